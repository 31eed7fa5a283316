# The recipe of the bundled model dq-detr-tiny: docs/model-zoo.md.
_base_ = [
    "../_base_/models/dq-detr_tiny.py",
    "../_base_/datasets/flickr30k_tiny.py",
    "../_base_/schedules/short.py",
    "../_base_/default_runtime.py",
]

model = dict(
    feature_augment=dict(type="MirrorFeatures"),
    bbox_head=dict(matcher=dict(drop_extra_boxes=True)),  # a caption is trained on at most 12 boxes, one for each query
)
train_dataloader = dict(batch_size=50)
train_cfg = dict(max_epochs=5)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=3e-3, weight_decay=0.1))
val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator
randomness = dict(seed=0)
score_threshold = 0.45
