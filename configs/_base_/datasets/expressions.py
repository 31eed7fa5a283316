# The generated expressions that train the rounds of the open models, with their schedule.
_base_ = ["flickr30k_tiny.py", "../schedules/short.py", "../default_runtime.py"]

# What tools/make_expressions.py reads, and how many samples of 16 expressions it tries to write for each photograph.
expressions = dict(
    flickr=dict(root=_base_.data_root, split="flickr8k-train", images=1200, samples=3),
    everyday=dict(annotations="data/coco/annotations/instances_val2017.json", root="data/coco/val2017", samples=4),
)
feature_cache = dict(amp=True)

load, boxes, pack = dict(type="LoadGroundingImage"), dict(type="LoadAnnotations"), dict(type="PackGroundingInputs")
full = dict(type="ResizeToGrid", long_side=768, min_short_side=512)
small = dict(type="ResizeToGrid", long_side=576, min_short_side=384)  # nearly halves the time of Flickr's cache
train_pipeline = [load, boxes, full, pack]
test_pipeline = [dict(type="LoadImageFromFile"), full, boxes, pack]

train_dataloader = dict(
    batch_size=8,
    sampler=dict(_delete_=True, type="DefaultSampler", shuffle=True),
    dataset=dict(
        _delete_=True,
        type="ConcatDataset",
        datasets=[
            dict(
                type="GroundingDataset", ann_file="data/expressions/flickr.jsonl", pipeline=[load, boxes, small, pack]
            ),
            dict(type="GroundingDataset", ann_file="data/expressions/everyday.jsonl", pipeline=train_pipeline),
        ],
    ),
)
val_cfg = val_dataloader = None
test_dataloader = dict(  # any file of referring expressions
    dataset=dict(
        _delete_=True,
        type="GroundingDataset",
        ann_file="data/referring/val.jsonl",
        test_mode=True,
        pipeline=test_pipeline,
    )
)
test_evaluator = [dict(type="RefAccuracyMetric")]

train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=3e-3, weight_decay=0.1))
custom_hooks = [dict(type="TrainedWeightsHook")]
randomness = dict(seed=0)
