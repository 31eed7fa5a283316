# ReSC's recipe: RMSprop for 100 epochs, halved every 10. The weight decay and the tenth of the rate for the
# encoders come from the authors' code.
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=100, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="GroundingTestLoop")

optim_wrapper = dict(
    type="OptimWrapper",
    constructor="GroupOptimWrapperConstructor",
    optimizer=dict(type="RMSprop", lr=1e-4, alpha=0.99, weight_decay=5e-4),
    paramwise_cfg=dict(lr={"backbone": 1e-5, "neck": 1e-5, "neck.mapping": 1e-4, "language_model": 1e-5}),
)
param_scheduler = dict(type="StepLR", by_epoch=True, step_size=10, gamma=0.5)

auto_scale_lr = dict(enable=False, base_batch_size=8)
