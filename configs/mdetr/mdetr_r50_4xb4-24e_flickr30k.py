# MDETR under DQ-DETR's base setting: the first row of that paper's Table 5. Nobody has trained it at this size.
_base_ = [
    "../_base_/datasets/flickr30k_detr.py",
    "../_base_/schedules/dq-detr_24e.py",
    "../_base_/default_runtime.py",
]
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
    backbone=dict(
        type="ResNet",
        depth=50,
        out_indices=(3,),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="https://download.pytorch.org/models/resnet50-0676ba61.pth"),
    ),
    neck=dict(type="ChannelMapper", in_channels=[2048], out_channels=256, kernel_size=1, act_cfg=None),
    language_model=dict(type="HFTextEncoder", name="FacebookAI/roberta-base", max_tokens=255),
    encoder=dict(type="JointEncoder", text_norm_eps=1e-12),
    num_queries=100,
    contrastive_dims=64,
)
score_threshold = 0.7
