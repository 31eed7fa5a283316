# Table 4: RefCOCO, RefCOCO+ and RefCOCOg trained together. One test run scores all eight splits.
_base_ = "dq-detr_r101_4xb4-5e_flickr30k-merged.py"

model = dict(bbox_head=dict(mask_attention=False))

held_out = [f"{name}_{split}" for name in ("refcoco", "refcoco+") for split in ("val", "testA", "testB")]
held_out += ["refcocog_val", "refcocog_test"]
files = "data/mdetr/finetune_{}.json"
expressions = dict(type="GroundingDataset", images="data/coco/train2014", whole_caption=True)

train_sets = [
    dict(
        expressions,
        ann_file=files.format(f"{name}_train"),
        exclude_images=[files.format(split) for split in held_out],
        pipeline=_base_.train_pipeline,
    )
    for name in ("refcoco", "refcoco+", "refcocog")
]
test_sets = [
    dict(expressions, ann_file=files.format(split), dataset_name=split, test_mode=True, pipeline=_base_.test_pipeline)
    for split in held_out
]
val_sets = [dataset for dataset in test_sets if dataset["dataset_name"].endswith("_val")]
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=train_sets))
val_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=val_sets))
test_dataloader = dict(dataset=dict(datasets=test_sets))

val_evaluator = [dict(type="RefAccuracyMetric")]
test_evaluator = val_evaluator
