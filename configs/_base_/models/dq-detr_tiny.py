# DQ-DETR at a size that a CPU can train: frozen encoders, and the switches that go beyond the paper.
custom_imports = dict(imports=["dq_detr"])

model = dict(
    type="DQDETR",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    backbone=dict(type="HFBackbone", name="facebook/dinov2-small", frozen=True),
    language_model=dict(
        type="HFTextEncoder", name="sentence-transformers/all-MiniLM-L6-v2", frozen=True, last_layers=5
    ),
    neck=dict(type="ContextNeck", in_channels=384, out_channels=96, num_heads=(3, 0)),
    encoder=dict(
        type="JointEncoder",
        embed_dims=96,
        num_layers=1,
        num_heads=3,
        feedforward_dims=192,
        dropout=0.0,
        update_image=False,
        text_kernel_size=3,
    ),
    bbox_head=dict(
        type="DualQueryHead",
        embed_dims=96,
        num_queries=12,
        num_layers=2,
        num_heads=3,
        feedforward_dims=192,
        dropout=0.0,
        mask_ratio=0.4,
        denoising=dict(num_groups=0),
        start=dict(type="TextQueries"),
        attention=dict(type="GaussianAttention"),
        refine=dict(type="BoxSampler"),
        matcher=dict(phrase_weight=6.0, sum_tokens=True),
        criterion=dict(
            iou_weight=3.0, phrase_weight=2.0, no_phrase_weight=0.6, phrase_reduction="mean", full_quality_iou=0.75
        ),
    ),
    test_cfg=dict(split_lists=True),
)

# The frozen encoders come from the hub by name, so a weights file may leave them out.
weight_keys = dict(missing=["backbone.", "language_model."])
