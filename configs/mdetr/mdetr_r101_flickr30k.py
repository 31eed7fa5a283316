# MDETR-R101 for the weights of its authors, which `mmground convert mdetr` reads: projects/mdetr/README.md.
_base_ = ["../_base_/datasets/flickr30k_test.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["mdetr"])

model = dict(
    type="MDETR",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        non_blocking=True,
    ),
    backbone=dict(type="ResNet", depth=101, out_indices=(3,), norm_eval=True),
    neck=dict(type="ChannelMapper", in_channels=[2048], out_channels=256, kernel_size=1, act_cfg=None),
    language_model=dict(type="HFTextEncoder", name="FacebookAI/roberta-base", pretrained=False, max_tokens=255),
    encoder=dict(type="JointEncoder", text_norm_eps=1e-12),
)
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True, backend="pillow"),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
score_threshold = 0.7
