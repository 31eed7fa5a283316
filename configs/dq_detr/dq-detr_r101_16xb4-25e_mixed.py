# Pre-training on MDETR's mix of Flickr30k, COCO and Visual Genome: Table 2, and Table 3's any-box half.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

resnet101 = "https://download.pytorch.org/models/resnet101-63fe2227.pth"
model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint=resnet101)))

mixed = dict(
    type="GroundingDataset",
    ann_file="data/mdetr/final_mixed_train.json",
    images=dict(coco="data/coco/train2014", vg="data/gqa/images"),
    skip_bad_samples=True,  # Visual Genome states some sizes wrongly
    pipeline=_base_.train_pipeline,
)
train_dataloader = dict(
    dataset=dict(_delete_=True, type="ConcatDataset", datasets=[_base_.train_dataloader.dataset, mixed])
)
# One test run scores val and test, each under its own name. Validation sees val alone.
splits = [{**_base_.val_dataloader.dataset, "split": split, "dataset_name": split} for split in ("val", "test")]
test_dataloader = dict(
    dataset=dict(_delete_=True, type="GroundingSplits", datasets=splits, pipeline=_base_.test_pipeline)
)

train_cfg = dict(max_epochs=25)
auto_scale_lr = dict(base_batch_size=64)
