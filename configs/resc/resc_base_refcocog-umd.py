# ReSC-Base on RefCOCOg (umd), from the authors' split files. One test run scores all of its splits in Table 1.
_base_ = [
    "../_base_/models/resc_base.py",
    "../_base_/datasets/resc_loaders.py",
    "../_base_/schedules/resc_100e.py",
    "../_base_/default_runtime.py",
]

files = "data/resc/gref_umd/gref_umd_{}.pth"
images = "data/coco/train2014"
train_dataloader = dict(dataset=dict(ann_file=files.format("train"), images=images))
val_dataloader = dict(dataset=dict(ann_file=files.format("val"), images=images))
test_sets = [
    dict(_base_.val_dataloader.dataset, ann_file=files.format(split), images=images, dataset_name=split)
    for split in ("val", "test")
]
test_dataloader = dict(dataset=dict(type="GroundingSplits", datasets=test_sets, pipeline=_base_.test_pipeline))

val_evaluator = [dict(type="RefAccuracyMetric", length_bins="refcocog")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="Acc@0.5", rule="greater"))

# The paper says 100 epochs; the authors' code trained RefCOCOg for 20 or 40, halving the rate ten times.
train_cfg = dict(max_epochs=40)
param_scheduler = dict(step_size=4)
