# DQ-DETR as in the paper. projects/dq_detr/README.md lists the choices made where the paper is silent.
custom_imports = dict(imports=["dq_detr"])

model = dict(
    type="DQDETR",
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
        # torchvision's ImageNet weights, by their address, so that torchvision need not be installed.
        init_cfg=dict(type="Pretrained", checkpoint="https://download.pytorch.org/models/resnet50-0676ba61.pth"),
    ),
    neck=dict(type="ChannelMapper", in_channels=[2048], out_channels=256, kernel_size=1, act_cfg=None),
    language_model=dict(type="HFTextEncoder", name="FacebookAI/roberta-base"),
    encoder=dict(
        type="JointEncoder",
        embed_dims=256,
        num_layers=6,
        num_heads=8,
        feedforward_dims=2048,
        dropout=0.1,
        position_temperature=20,
    ),
    bbox_head=dict(
        type="DualQueryHead",
        embed_dims=256,
        num_queries=100,
        num_layers=6,
        num_heads=8,
        feedforward_dims=2048,
        phrase_dims=64,
        temperature=0.07,
        mask_ratio=0.5,
        mask_attention=True,
        dual_queries=True,
        share_positions=True,
        # As in the code of DAB-DETR and DN-DETR, but for `share_scales`, which lost in our trials.
        dropout=0.0,
        separate_positions=True,
        look_forward_twice=True,
        any_size_anchors=True,
        position_temperature=20,
        denoising=dict(num_groups=5, noise_scale=0.4, content_std=1.0),
        # As in MDETR's code.
        matcher=dict(phrase_weight=1.0, bbox_weight=5.0, iou_weight=2.0, sum_tokens=True),
        criterion=dict(
            phrase_weight=1.0, bbox_weight=5.0, iou_weight=2.0, no_phrase_weight=0.05, phrase_reduction="sum"
        ),
    ),
)
