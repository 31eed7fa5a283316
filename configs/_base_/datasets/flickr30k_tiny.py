# Flickr30k Entities for the small models, whose frozen encoders run once and fill the feature cache.
# They read the images that are also in Flickr8k, from the official folder or from a copy of only those.
data_root = "data/flickr_subset" if __import__("os").path.isdir("data/flickr_subset") else "data/flickr30k"
feature_cache = dict(root="data/feature_cache")

resize = dict(type="Resize", scale=(224, 224), keep_ratio=False, backend="pillow", interpolation="bicubic")
train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations"),
    resize,
    dict(type="PackGroundingInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    resize,
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]

# An image's captions are adjacent in a batch and share the work on it. With stored features, workers only add copies.
train_dataloader = dict(
    batch_size=40,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=True),
    dataset=dict(type="GroundingDataset", data_root=data_root, split="flickr8k-train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=40,
    num_workers=0,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(
        type="GroundingDataset", data_root=data_root, split="flickr8k-val", test_mode=True, pipeline=test_pipeline
    ),
)
test_dataloader = val_dataloader
