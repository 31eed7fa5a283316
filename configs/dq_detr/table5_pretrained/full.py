# Table 5's last row on generated scenes, from a trained backbone and text encoder, as the paper's rows start.
# projects/dq_detr/README.md has the commands that make the start weights.
_base_ = "../table5/full.py"

load_from = "work_dirs/table5_start.safetensors"
weight_keys = dict(missing=["neck.", "encoder.", "bbox_head."])
model = dict(backbone=dict(frozen=True), language_model=dict(frozen=True))
train_cfg = dict(max_epochs=6)
