custom_imports = dict(imports=[
    'dq_detr',
])
default_hooks = dict(
    checkpoint=dict(interval=1, max_keep_ckpts=2, type='CheckpointHook'),
    logger=dict(interval=50, type='LoggerHook'),
    param_scheduler=dict(type='ParamSchedulerHook'),
    sampler_seed=dict(type='DistSamplerSeedHook'),
    step_checkpoint=dict(interval=1, type='StepCheckpointHook'),
    timer=dict(type='IterTimerHook'),
    visualization=dict(type='CaptionVisualizationHook'))
default_scope = 'mmdet'
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
load_from = None
log_level = 'INFO'
log_processor = dict(by_epoch=True, type='LogProcessor', window_size=50)
model = dict(
    backbone=dict(
        config=dict(
            depths=[
                1,
            ],
            downsample_in_first_stage=True,
            embedding_size=4,
            hidden_sizes=[
                8,
            ],
            layer_type='basic',
            model_type='resnet'),
        norm_eval=False,
        type='HFBackbone'),
    bbox_head=dict(
        attention=dict(type='GaussianAttention'),
        criterion=dict(
            full_quality_iou=0.75,
            iou_weight=3.0,
            no_phrase_weight=0.6,
            phrase_reduction='mean',
            phrase_weight=2.0),
        denoising=dict(num_groups=0),
        dropout=0.0,
        embed_dims=8,
        feedforward_dims=8,
        mask_ratio=0.4,
        matcher=dict(phrase_weight=6.0, sum_tokens=True),
        num_heads=2,
        num_layers=2,
        num_queries=8,
        phrase_dims=8,
        refine=dict(type='BoxSampler'),
        start=dict(type='TextQueries'),
        type='DualQueryHead'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor'),
    encoder=dict(
        dropout=0.0,
        embed_dims=8,
        feedforward_dims=8,
        num_heads=2,
        num_layers=1,
        text_dropout=0.0,
        text_kernel_size=3,
        type='JointEncoder',
        update_image=False),
    language_model=dict(
        config=dict(
            attention_probs_dropout_prob=0.0,
            hidden_dropout_prob=0.0,
            hidden_size=8,
            intermediate_size=8,
            max_position_embeddings=48,
            model_type='bert',
            num_attention_heads=2,
            num_hidden_layers=1),
        type='HFTextEncoder',
        vocabulary=[
            'red',
            'green',
            'blue',
            'yellow',
            'circle',
            'square',
            'triangle',
            'circles',
            'squares',
            'triangles',
            'two',
            'three',
            'four',
            'the',
            'and',
            'with',
            'one',
            'on',
            'left',
            'right',
            'of',
            'find',
            'we',
            'see',
            'look',
            'at',
        ]),
    neck=dict(
        in_channels=8, num_heads=(0, ), out_channels=8, type='ContextNeck'),
    test_cfg=dict(split_lists=True),
    type='DQDETR')
optim_wrapper = dict(
    clip_grad=dict(max_norm=1.0),
    constructor='GroupOptimWrapperConstructor',
    optimizer=dict(lr=0.004, type='MuonAdamW', weight_decay=0.05),
    paramwise_cfg=dict(decay_vectors=False),
    type='OptimWrapper')
param_scheduler = dict(
    by_epoch=False, default=dict(decay_start=0.4, warmup=0.03), type='GroupLR')
randomness = dict(seed=0)
resume = False
runner_type = 'mmdet.GroundingRunner'
score_threshold = 0.5
test_cfg = dict(type='GroundingTestLoop')
test_dataloader = dict(
    batch_size=32,
    dataset=dict(
        num_images=100,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(keep_ratio=False, scale=(
                64,
                64,
            ), type='Resize'),
            dict(type='LoadAnnotations'),
            dict(type='PackGroundingInputs'),
        ],
        split='val',
        test_mode=True,
        type='ShapesDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='ImageGroupSampler'))
test_evaluator = [
    dict(type='CMAPMetric'),
    dict(type='PhraseRecallMetric'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(keep_ratio=False, scale=(
        64,
        64,
    ), type='Resize'),
    dict(type='LoadAnnotations'),
    dict(type='PackGroundingInputs'),
]
train_cfg = dict(max_epochs=2, type='EpochBasedTrainLoop', val_interval=1)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        num_images=4,
        pipeline=[
            dict(type='LoadGroundingImage'),
            dict(type='LoadAnnotations'),
            dict(type='PackGroundingInputs'),
        ],
        split='train',
        type='ShapesDataset'),
    num_workers=0,
    sampler=dict(shuffle=True, type='ImageGroupSampler'))
train_pipeline = [
    dict(type='LoadGroundingImage'),
    dict(type='LoadAnnotations'),
    dict(type='PackGroundingInputs'),
]
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
    batch_size=32,
    dataset=dict(
        num_images=2,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(keep_ratio=False, scale=(
                64,
                64,
            ), type='Resize'),
            dict(type='LoadAnnotations'),
            dict(type='PackGroundingInputs'),
        ],
        split='val',
        test_mode=True,
        type='ShapesDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='ImageGroupSampler'))
val_evaluator = [
    dict(type='CMAPMetric'),
    dict(type='PhraseRecallMetric'),
]
vis_backends = [
    dict(type='LocalVisBackend'),
]
visualizer = dict(
    name='visualizer',
    type='GroundingVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])
vocabulary = [
    'red',
    'green',
    'blue',
    'yellow',
    'circle',
    'square',
    'triangle',
    'circles',
    'squares',
    'triangles',
    'two',
    'three',
    'four',
    'the',
    'and',
    'with',
    'one',
    'on',
    'left',
    'right',
    'of',
    'find',
    'we',
    'see',
    'look',
    'at',
]
weight_keys = dict(missing=[])
work_dir = 'run'
