custom_imports = dict(imports=['dq_detr'])
model = dict(
    type='DQDETR',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type='HFBackbone',
        name='facebook/dinov2-small',
        frozen=True,
        revision='ed25f3a31f01632728cabb09d1542f84ab7b0056',
    ),
    language_model=dict(
        type='HFTextEncoder',
        name='sentence-transformers/all-MiniLM-L6-v2',
        frozen=True,
        last_layers=5,
        revision='1110a243fdf4706b3f48f1d95db1a4f5529b4d41',
    ),
    neck=dict(type='ContextNeck', in_channels=384, out_channels=96, num_heads=(3, 0)),
    encoder=dict(
        type='JointEncoder',
        embed_dims=96,
        num_layers=1,
        num_heads=3,
        feedforward_dims=192,
        dropout=0.0,
        update_image=False,
        text_kernel_size=3,
    ),
    bbox_head=dict(
        type='DualQueryHead',
        embed_dims=96,
        num_queries=12,
        num_layers=2,
        num_heads=3,
        feedforward_dims=192,
        dropout=0.0,
        mask_ratio=0.4,
        denoising=dict(num_groups=0),
        start=dict(type='TextQueries'),
        attention=dict(type='GaussianAttention'),
        refine=dict(type='BoxSampler'),
        matcher=dict(phrase_weight=6.0, sum_tokens=True),
        criterion=dict(
            iou_weight=3.0,
            phrase_weight=2.0,
            no_phrase_weight=0.6,
            phrase_reduction='mean',
            full_quality_iou=0.75,
        ),
    ),
    test_cfg=dict(split_lists=True),
    feature_augment=dict(type='MirrorFeatures'),
)
weight_keys = dict(missing=['backbone.', 'language_model.'])
default_scope = 'mmdet'
test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=(224, 224), keep_ratio=False, backend='pillow', interpolation='bicubic'),
            dict(type='LoadAnnotations'),
            dict(type='PackGroundingInputs'),
        ],
    ),
)
