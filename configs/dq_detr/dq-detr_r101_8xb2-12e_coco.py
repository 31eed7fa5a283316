# Detection from a caption of class names. The paper fixes only the 8 GPUs; the schedule is mmdet's usual 1x.
_base_ = "dq-detr_r101_16xb4-25e_mixed.py"

load_from = "work_dirs/dq-detr_r101_16xb4-25e_mixed/epoch_25.pth"
model = dict(backbone=dict(init_cfg=None), test_cfg=dict(mode="detection", max_per_img=100))

coco = dict(_delete_=True, type="GroundingDataset", data_root="data/coco")
train_file, val_file = "annotations/instances_train2017.json", "annotations/instances_val2017.json"
train_dataloader = dict(
    batch_size=2, dataset=dict(coco, ann_file=train_file, images="train2017", pipeline=_base_.train_pipeline)
)
val_dataloader = dict(
    batch_size=1, dataset=dict(coco, ann_file=val_file, images="val2017", test_mode=True, pipeline=_base_.test_pipeline)
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="CocoMetric", ann_file=f"data/coco/{val_file}", metric="bbox")]
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=12)
param_scheduler = dict(default=dict(drop_epochs=[8, 11]))
auto_scale_lr = dict(base_batch_size=16)
