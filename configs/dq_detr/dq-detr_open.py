# The first stage of the bundled model dq-detr-open, which learns captions.
# Run tools/make_lessons.py first: projects/mmground/bundled/dq-detr-open/README.md.
_base_ = [
    "../_base_/models/dq-detr_open.py",
    "../_base_/datasets/flickr30k_tiny.py",
    "../_base_/schedules/short.py",
    "../_base_/default_runtime.py",
]

# What tools/make_lessons.py reads, and how many texts it adds to each photograph.
lessons = dict(
    flickr=dict(root=_base_.data_root, split="flickr8k-train", images=6000, texts=2),
    everyday=dict(root="data/coco/val2017", images=400, texts=12),
)
feature_cache = dict(amp=True)

load, boxes, pack = dict(type="LoadGroundingImage"), dict(type="LoadAnnotations"), dict(type="PackGroundingInputs")
full = dict(type="ResizeToGrid", long_side=768, min_short_side=512)
small = dict(type="ResizeToGrid", long_side=576, min_short_side=384)  # nearly halves the time of Flickr's cache
train_pipeline = [load, boxes, full, pack]
test_pipeline = [dict(type="LoadImageFromFile"), full, boxes, pack]

train_dataloader = dict(
    batch_size=56,
    dataset=dict(
        _delete_=True,
        type="ConcatDataset",
        datasets=[
            dict(type="GroundingDataset", ann_file="data/lessons/flickr.jsonl", pipeline=[load, boxes, small, pack]),
            dict(type="GroundingDataset", ann_file="data/lessons/everyday.jsonl", pipeline=train_pipeline),
        ],
    ),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=3, val_interval=3)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=3e-3, weight_decay=0.1))
custom_hooks = [dict(type="TrainedWeightsHook")]
randomness = dict(seed=0)
score_threshold = 0.35
