custom_imports = {'imports': ['dq_detr']}
model = {'type': 'DQDETR',
 'data_preprocessor': {'type': 'DetDataPreprocessor',
                       'mean': [123.675, 116.28, 103.53],
                       'std': [58.395, 57.12, 57.375],
                       'bgr_to_rgb': True},
 'backbone': {'type': 'HFBackbone',
              'name': 'facebook/dinov2-small',
              'frozen': True,
              'revision': 'ed25f3a31f01632728cabb09d1542f84ab7b0056'},
 'language_model': {'type': 'HFTextEncoder',
                    'name': 'sentence-transformers/all-MiniLM-L6-v2',
                    'frozen': True,
                    'last_layers': 5,
                    'revision': '1110a243fdf4706b3f48f1d95db1a4f5529b4d41'},
 'neck': {'type': 'ContextNeck', 'in_channels': 384, 'out_channels': 96, 'num_heads': (3, 0)},
 'encoder': {'type': 'JointEncoder',
             'embed_dims': 96,
             'num_layers': 1,
             'num_heads': 3,
             'feedforward_dims': 192,
             'dropout': 0.0,
             'update_image': False,
             'text_kernel_size': 3},
 'bbox_head': {'type': 'DualQueryHead',
               'embed_dims': 96,
               'num_queries': 12,
               'num_layers': 2,
               'num_heads': 3,
               'feedforward_dims': 192,
               'dropout': 0.0,
               'mask_ratio': 0.4,
               'denoising': {'num_groups': 0},
               'start': {'type': 'TextQueries'},
               'attention': {'type': 'GaussianAttention'},
               'refine': {'type': 'BoxSampler'},
               'matcher': {'phrase_weight': 6.0, 'sum_tokens': True},
               'criterion': {'iou_weight': 3.0,
                             'phrase_weight': 2.0,
                             'no_phrase_weight': 0.6,
                             'phrase_reduction': 'mean',
                             'full_quality_iou': 0.75}},
 'test_cfg': {'split_lists': True},
 'feature_augment': {'type': 'MirrorFeatures'}}
weight_keys = {'missing': ['backbone.', 'language_model.']}
data_root = 'data/flickr30k'
feature_cache = {'root': 'data/feature_cache'}
resize = {'type': 'Resize', 'scale': (224, 224), 'keep_ratio': False, 'backend': 'pillow', 'interpolation': 'bicubic'}
train_pipeline = [{'type': 'LoadGroundingImage'},
 {'type': 'LoadAnnotations'},
 {'type': 'Resize',
  'scale': (224, 224),
  'keep_ratio': False,
  'backend': 'pillow',
  'interpolation': 'bicubic'},
 {'type': 'PackGroundingInputs'}]
test_pipeline = [{'type': 'LoadImageFromFile'},
 {'type': 'Resize',
  'scale': (224, 224),
  'keep_ratio': False,
  'backend': 'pillow',
  'interpolation': 'bicubic'},
 {'type': 'LoadAnnotations'},
 {'type': 'PackGroundingInputs'}]
train_dataloader = {'batch_size': 50,
 'num_workers': 0,
 'sampler': {'type': 'ImageGroupSampler', 'shuffle': True},
 'dataset': {'type': 'GroundingDataset',
             'data_root': 'data/flickr30k',
             'split': 'flickr8k-train',
             'pipeline': [{'type': 'LoadGroundingImage'},
                          {'type': 'LoadAnnotations'},
                          {'type': 'Resize',
                           'scale': (224, 224),
                           'keep_ratio': False,
                           'backend': 'pillow',
                           'interpolation': 'bicubic'},
                          {'type': 'PackGroundingInputs'}]}}
val_dataloader = {'batch_size': 40,
 'num_workers': 0,
 'sampler': {'type': 'ImageGroupSampler', 'shuffle': False},
 'dataset': {'type': 'GroundingDataset',
             'data_root': 'data/flickr30k',
             'split': 'flickr8k-val',
             'test_mode': True,
             'pipeline': [{'type': 'LoadImageFromFile'},
                          {'type': 'Resize',
                           'scale': (224, 224),
                           'keep_ratio': False,
                           'backend': 'pillow',
                           'interpolation': 'bicubic'},
                          {'type': 'LoadAnnotations'},
                          {'type': 'PackGroundingInputs'}]}}
test_dataloader = {'batch_size': 40,
 'num_workers': 0,
 'sampler': {'type': 'ImageGroupSampler', 'shuffle': False},
 'dataset': {'type': 'GroundingDataset',
             'data_root': 'data/flickr30k',
             'split': 'flickr8k-val',
             'test_mode': True,
             'pipeline': [{'type': 'LoadImageFromFile'},
                          {'type': 'Resize',
                           'scale': (224, 224),
                           'keep_ratio': False,
                           'backend': 'pillow',
                           'interpolation': 'bicubic'},
                          {'type': 'LoadAnnotations'},
                          {'type': 'PackGroundingInputs'}]}}
train_cfg = {'type': 'EpochBasedTrainLoop', 'max_epochs': 5, 'val_interval': 1}
val_cfg = {'type': 'ValLoop'}
test_cfg = {'type': 'GroundingTestLoop'}
optim_wrapper = {'type': 'OptimWrapper',
 'constructor': 'GroupOptimWrapperConstructor',
 'optimizer': {'type': 'MuonAdamW', 'lr': 0.003, 'weight_decay': 0.1},
 'paramwise_cfg': {'decay_vectors': False},
 'clip_grad': {'max_norm': 1.0}}
param_scheduler = {'type': 'GroupLR', 'by_epoch': False, 'default': {'warmup': 0.03, 'decay_start': 0.4}}
default_scope = 'mmdet'
runner_type = 'mmdet.GroundingRunner'
default_hooks = {'timer': {'type': 'IterTimerHook'},
 'logger': {'type': 'LoggerHook', 'interval': 50},
 'param_scheduler': {'type': 'ParamSchedulerHook'},
 'checkpoint': {'type': 'CheckpointHook', 'interval': 1, 'max_keep_ckpts': 2},
 'sampler_seed': {'type': 'DistSamplerSeedHook'},
 'visualization': {'type': 'CaptionVisualizationHook'}}
env_cfg = {'cudnn_benchmark': False,
 'mp_cfg': {'mp_start_method': 'fork', 'opencv_num_threads': 0},
 'dist_cfg': {'backend': 'nccl'}}
vis_backends = [{'type': 'LocalVisBackend'}]
visualizer = {'type': 'GroundingVisualizer', 'vis_backends': [{'type': 'LocalVisBackend'}], 'name': 'visualizer'}
log_processor = {'type': 'LogProcessor', 'window_size': 50, 'by_epoch': True}
log_level = 'INFO'
load_from = None
resume = False
val_evaluator = [{'type': 'CMAPMetric'}, {'type': 'PhraseRecallMetric'}]
test_evaluator = [{'type': 'CMAPMetric'}, {'type': 'PhraseRecallMetric'}]
randomness = {'seed': 0}
score_threshold = 0.25
class_prompts = {'person': 'a woman', 'flag': 'flag'}
