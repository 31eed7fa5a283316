# Generated scenes of 64x64 pixels, written to data/shapes on first use.
# For one expression and one box a sample, set `kind="referring"` in each dataset.
train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(64, 64), keep_ratio=False),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]

train_dataloader = dict(
    batch_size=32,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=True),
    dataset=dict(type="ShapesDataset", split="train", num_images=4000, pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(type="ShapesDataset", split="val", num_images=100, pipeline=test_pipeline, test_mode=True),
)
test_dataloader = val_dataloader

val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator
