default_scope = "mmdet"
runner_type = "mmdet.GroundingRunner"

default_hooks = dict(
    timer=dict(type="IterTimerHook"),
    logger=dict(type="LoggerHook", interval=50),
    param_scheduler=dict(type="ParamSchedulerHook"),
    # Keep at least two: the oldest is deleted before the new one is written.
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2),
    step_checkpoint=dict(type="StepCheckpointHook", interval=2000),  # for a resume inside an epoch
    val_loss=dict(type="ValLossHook", num_samples=64),
    sampler_seed=dict(type="DistSamplerSeedHook"),
    visualization=dict(type="CaptionVisualizationHook"),
)

env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),  # the runner takes gloo where there is no GPU
)

vis_backends = [dict(type="LocalVisBackend")]
visualizer = dict(type="GroundingVisualizer", vis_backends=vis_backends, name="visualizer")
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"

load_from = None
resume = False
