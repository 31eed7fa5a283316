# DQ-DETR on the towers of SigLIP 2, in which only LoRA adapters train. It needs the `lora` extra.
# This recipe has not been trained at full size: its rate and length are a starting point, and it has no score.
_base_ = [
    "../_base_/models/dq-detr_r50.py",
    "../_base_/datasets/refcoco_384.py",
    "../_base_/schedules/short.py",
    "../_base_/default_runtime.py",
]

siglip = "google/siglip2-base-patch16-224"
model = dict(
    data_preprocessor=dict(mean=[127.5] * 3, std=[127.5] * 3),
    backbone=dict(_delete_=True, type="HFBackbone", name=siglip, lora=dict(r=16, lora_alpha=32)),
    neck=dict(in_channels=[768]),
    language_model=dict(name=siglip, lora=dict(r=16, lora_alpha=32)),
    bbox_head=dict(mask_attention=False),  # as in the paper on RefCOCO
)
optim_wrapper = dict(optimizer=dict(lr=1e-4, weight_decay=1e-4), clip_grad=dict(max_norm=0.1))
