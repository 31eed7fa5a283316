# ReSC-Base on RefCOCO, from the authors' split files. One test run scores all of its splits in Table 1.
_base_ = [
    "../_base_/models/resc_base.py",
    "../_base_/datasets/resc_loaders.py",
    "../_base_/schedules/resc_100e.py",
    "../_base_/default_runtime.py",
]

files = "data/resc/unc/unc_{}.pth"
images = "data/coco/train2014"
train_dataloader = dict(dataset=dict(ann_file=files.format("train"), images=images))
val_dataloader = dict(dataset=dict(ann_file=files.format("val"), images=images))
test_sets = [
    dict(_base_.val_dataloader.dataset, ann_file=files.format(split), images=images, dataset_name=split)
    for split in ("val", "testA", "testB")
]
test_dataloader = dict(dataset=dict(type="GroundingSplits", datasets=test_sets, pipeline=_base_.test_pipeline))

val_evaluator = [dict(type="RefAccuracyMetric", length_bins="refcoco")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="Acc@0.5", rule="greater"))
