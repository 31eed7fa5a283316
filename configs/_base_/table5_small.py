# What the rows of Table 5 share at a size that a CPU can train: frozen encoders, a narrow encoder and the schedule.
_base_ = ["datasets/flickr30k_tiny.py", "schedules/short.py", "default_runtime.py"]

sizes = dict(embed_dims=128, num_heads=4, feedforward_dims=256, dropout=0.0)
# With frozen text features, queries hedge between phrases unless the phrase counts for more than MDETR's 1.
matcher = dict(phrase_weight=4.0, sum_tokens=True, drop_extra_boxes=True)
model = dict(
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    backbone=dict(type="HFBackbone", name="facebook/dinov2-base", frozen=True),
    # The mean of all layers and the embeddings. The last layers alone say too little about a word's position.
    language_model=dict(
        type="HFTextEncoder", name="sentence-transformers/all-MiniLM-L6-v2", frozen=True, last_layers=7, max_tokens=255
    ),
    feature_augment=dict(type="MirrorFeatures", channel_dropout=0.1),
    neck=dict(type="ChannelMapper", in_channels=[768], out_channels=128, kernel_size=1, act_cfg=None),
    encoder=dict(type="JointEncoder", num_layers=2, **sizes),
)
weight_keys = dict(missing=["backbone.", "language_model."])
feature_cache = dict(amp=True)

train_dataloader = dict(batch_size=32, sampler=dict(type="DefaultSampler"))
train_cfg = dict(max_epochs=8)
param_scheduler = dict(default=dict(warmup=0.0525, decay_start=0.35))
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=3e-3, weight_decay=0.1))
custom_hooks = [dict(type="TrainedWeightsHook")]
val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator
randomness = dict(seed=0)
