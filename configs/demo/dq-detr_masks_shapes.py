# Referring segmentation: the small DQ-DETR with a mask for each query, on generated scenes. Nothing is downloaded.
_base_ = "dq-detr_shapes.py"

model = dict(bbox_head=dict(type="RefMaskHead"))

train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations", with_mask=True),
    dict(type="PackGroundingInputs"),
]
train_dataloader = dict(dataset=dict(kind="referring", masks=True, num_images=4000, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(kind="referring", masks=True, keep_record=True))
test_dataloader = dict(dataset=dict(kind="referring", masks=True, keep_record=True, split="test", num_images=250))

val_evaluator = [dict(type="RefMaskMetric"), dict(type="RefAccuracyMetric", topk=1, length_bins=())]
test_evaluator = val_evaluator
