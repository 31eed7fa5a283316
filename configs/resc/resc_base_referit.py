# ReSC-Base on ReferItGame, from the authors' split files.
_base_ = [
    "../_base_/models/resc_base.py",
    "../_base_/datasets/resc_loaders.py",
    "../_base_/schedules/resc_100e.py",
    "../_base_/default_runtime.py",
]

files = "data/resc/referit/referit_{}.pth"
images = "data/referit/images"
train_dataloader = dict(dataset=dict(ann_file=files.format("train"), images=images))
val_dataloader = dict(dataset=dict(ann_file=files.format("val"), images=images))
test_dataloader = dict(dataset=dict(_base_.val_dataloader.dataset, ann_file=files.format("test"), images=images))

val_evaluator = [dict(type="RefAccuracyMetric", length_bins="referit")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="Acc@0.5", rule="greater"))

# The anchors stay RefCOCO's: the released ReferItGame weights were trained with those.
