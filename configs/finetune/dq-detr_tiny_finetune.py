# Fine-tunes the bundled dq-detr-tiny on two JSONL files of your own: docs/small-models.md.
# Name them here, or in the environment variables TRAIN_JSONL and VAL_JSONL.
_base_ = "../dq_detr/dq-detr_tiny_flickr30k.py"

train_file = "{{$TRAIN_JSONL:data/own/train.jsonl}}"
val_file = "{{$VAL_JSONL:data/own/val.jsonl}}"
load_from = "dq-detr-tiny"
model = dict(bbox_head=dict(matcher=dict(drop_extra_boxes=False)))  # for more than 12 boxes, raise num_queries

train_dataloader = dict(batch_size=16, dataset=dict(ann_file=train_file, data_root=None, split=None))
val_dataloader = dict(dataset=dict(ann_file=val_file, data_root=None, split=None))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=6, val_interval=2)
optim_wrapper = dict(optimizer=dict(lr=1.5e-3))
