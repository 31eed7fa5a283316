# Fine-tunes mmdet's MM-Grounding-DINO on your own grounding files: docs/mmdetection.md.
# It is tested only at a small size, with random weights. The schedule is that of mmdet's own fine-tuning example.
_base_ = "mmdet::mm_grounding_dino/grounding_dino_swin-t_pretrain_obj365.py"
custom_imports = dict(imports=["mmground.register"])
runner_type = "mmdet.GroundingRunner"

# From https://download.openmmlab.com/mmdetection/v3.0/mm_grounding_dino/grounding_dino_swin-t_pretrain_obj365_goldg_v3det/
load_from = "grounding_dino_swin-t_pretrain_obj365_goldg_v3det_20231218_095741-e316e297.pth"
# Checkpoints that were saved with an early transformers 4 hold this buffer.
weight_keys = dict(unexpected=["language_model.language_backbone.body.model.embeddings.position_ids"])
model = dict(backbone=dict(init_cfg=None), language_model=dict(name="google-bert/bert-base-uncased"))

train_pipeline = [
    dict(type="LoadGroundingImage"),
    dict(type="LoadAnnotations"),
    dict(type="RandomChoiceResize", scales=[(side, 1333) for side in range(480, 801, 32)], keep_ratio=True),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(0.01, 0.01), keep_empty=False),
    dict(type="PackGroundingInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="FixScaleResize", scale=(800, 1333), keep_ratio=True, backend="pillow"),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]
train_dataloader = dict(
    _delete_=True,
    batch_size=4,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="GroundingDataset", ann_file="data/train.jsonl", pipeline=train_pipeline),
)
val_dataloader = dict(
    _delete_=True,
    batch_size=1,
    num_workers=2,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(type="GroundingDataset", ann_file="data/val.jsonl", test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=20)
optim_wrapper = dict(
    optimizer=dict(lr=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.0), language_model=dict(lr_mult=0.0))),
)
param_scheduler = [dict(type="MultiStepLR", milestones=[15], gamma=0.1)]
auto_scale_lr = dict(base_batch_size=32)

default_hooks = dict(
    checkpoint=dict(max_keep_ckpts=2),
    val_loss=dict(type="ValLossHook"),
    visualization=dict(type="CaptionVisualizationHook"),
)
visualizer = dict(type="GroundingVisualizer")
