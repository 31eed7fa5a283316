# ReSC's rounds on the towers of SigLIP 2, in which only LoRA adapters train. It needs the `lora` extra.
# This recipe has not been trained at full size: its rate and length are a starting point, and it has no score.
_base_ = ["../_base_/datasets/refcoco_384.py", "../_base_/schedules/short.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["resc"])

siglip = "google/siglip2-base-patch16-224"
model = dict(
    type="ReSC",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[127.5] * 3, std=[127.5] * 3, bgr_to_rgb=True),
    backbone=dict(type="HFBackbone", name=siglip, lora=dict(r=16, lora_alpha=32)),
    neck=dict(type="ReSCNeck", in_channels=768, out_channels=512),
    language_model=dict(type="HFTextEncoder", name=siglip, lora=dict(r=16, lora_alpha=32)),
    bbox_head=dict(
        type="ReSCHead",
        embed_dims=512,
        text_dims=768,
        boxes=dict(
            type="AnchorBoxes",
            anchors=[(373, 326), (156, 198), (116, 90), (59, 119), (62, 45), (30, 61), (33, 23), (16, 30), (10, 13)],
            reference_size=416,
        ),
    ),
)
sync_bn = "torch"
optim_wrapper = dict(optimizer=dict(lr=2e-4))
score_threshold = 0.0
