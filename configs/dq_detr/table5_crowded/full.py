# Table 5's last row on a few crowded scenes. It levels off well below 100, and the seed matters more than the row.
_base_ = "../table5_pretrained/full.py"

scenes = dict(type="ShapesDataset", kind="crowded", num_images=256, pipeline=_base_.train_pipeline)
train_dataloader = dict(dataset=dict(_delete_=True, **scenes))
val_dataloader = dict(dataset=dict(kind="crowded", num_images=200))
test_dataloader = dict(dataset=dict(kind="crowded"))
train_cfg = dict(max_epochs=96, val_interval=16)
default_hooks = dict(checkpoint=dict(interval=16))
