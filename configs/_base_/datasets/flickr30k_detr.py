# Flickr30k Entities with MDETR's augmentation, which has no flip. docs/datasets.md gives the layout.
data_root = "data/flickr30k"

scales = dict(
    type="RandomChoiceResize", scales=[(side, 1333) for side in range(480, 801, 32)], keep_ratio=True, backend="pillow"
)
shrink = dict(
    type="RandomChoiceResize", scales=[(side, 100_000) for side in (400, 500, 600)], keep_ratio=True, backend="pillow"
)
train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations"),
    dict(type="RandomChoice", transforms=[[scales], [shrink, dict(type="BoxKeepingCrop", min_size=384), scales]]),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(0.01, 0.01), keep_empty=False),  # such as a box outside the image
    dict(type="PackGroundingInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True, backend="pillow"),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]

train_dataloader = dict(
    batch_size=4,
    num_workers=2,
    pin_memory=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="GroundingDataset", data_root=data_root, split="train", pipeline=train_pipeline),
)
# The model runs the images of a test batch size by size, so the batch size changes no score.
val_dataloader = dict(
    batch_size=5,
    num_workers=2,
    pin_memory=True,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(type="GroundingDataset", data_root=data_root, split="val", test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader

val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator
