# ReSC-Base as the authors' code builds it, which their weights need.
custom_imports = dict(imports=["resc"])

model = dict(
    type="ReSC",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        non_blocking=True,
    ),
    backbone=dict(type="Darknet", depth=53, out_indices=(3, 4, 5), norm_eval=False),
    neck=dict(type="YOLOV3TapNeck", strides=[8], out_channels=512),
    language_model=dict(
        type="HFTextEncoder",
        name="google-bert/bert-base-uncased",
        frozen=True,
        keep_dropout=True,
        last_layers=4,
        pool="mean",
        max_tokens=20,  # 18 word pieces, [CLS] and [SEP]
        truncate=True,
    ),
    bbox_head=dict(
        type="ReSCHead",
        embed_dims=512,
        text_dims=768,
        rounds=dict(num_rounds=3, sub_query=dict(type="SubQueryLearner"), fusion=dict(type="SubQueryModulation")),
        boxes=dict(
            type="AnchorBoxes",
            anchors=[(373, 326), (156, 198), (116, 90), (59, 119), (62, 45), (30, 61), (33, 23), (16, 30), (10, 13)],
            reference_size=416,
        ),
    ),
    # MMDetection's YOLOv3 fills the backbone and the neck. It was trained on COCO train2017, which holds the
    # validation and test images of RefCOCO, RefCOCO+ and RefCOCOg.
    init_cfg=dict(
        type="Pretrained",
        checkpoint="https://download.openmmlab.com/mmdetection/v2.0/yolo/yolov3_d53_mstrain-416_273e_coco/"
        "yolov3_d53_mstrain-416_273e_coco-2b60fcd9.pth",
    ),
)
sync_bn = "torch"
custom_hooks = [dict(type="CutQueriesHook")]
