# A schedule for small models. Its curve is given in fractions of the run, so any length works.
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=10, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="GroundingTestLoop")

optim_wrapper = dict(
    type="OptimWrapper",
    constructor="GroupOptimWrapperConstructor",
    optimizer=dict(type="AdamW", lr=1.5e-3, weight_decay=0.05),
    paramwise_cfg=dict(decay_vectors=False),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type="GroupLR", by_epoch=False, default=dict(warmup=0.03, decay_start=0.4))
