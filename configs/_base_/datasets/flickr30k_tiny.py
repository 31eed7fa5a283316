# Flickr30k Entities for the small models, whose frozen encoders run once and fill the feature cache.
# Any part of the data set works, in the official layout: docs/datasets.md.
data_root = "data/flickr_subset"
feature_cache = dict(root="data/feature_cache")

resize = dict(type="Resize", scale=(224, 224), keep_ratio=False, backend="pillow", interpolation="bicubic")
train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations"),
    resize,
    dict(type="PackGroundingInputs"),
]
test_pipeline = [
    dict(type="LoadGroundingImage"),
    resize,
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]

# An image's captions are adjacent in a batch and share the work on it. With stored features, workers only add copies.
train_dataloader = dict(
    batch_size=40,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=True),
    dataset=dict(type="GroundingDataset", data_root=data_root, split="train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=40,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(type="GroundingDataset", data_root=data_root, split="val", test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
