# Table 5's last row on generated scenes, from a trained backbone and text encoder, as the paper's rows start.
# projects/dq_detr/README.md has the commands that make the start weights.
_base_ = "../../demo/dq-detr_paper_shapes.py"

load_from = "work_dirs/table5_start.safetensors"
weight_keys = dict(missing=["neck.", "encoder.", "bbox_head."])
model = dict(
    backbone=dict(frozen=True),
    language_model=dict(frozen=True),
    # The paper's 0.05 is for 100 pairs. This gives the unmatched ones of 12 the same weight together.
    bbox_head=dict(criterion=dict(no_phrase_weight=0.05 * 100 / 12)),
)

# From the hard scenes alone, a model of this size does not learn to tie words to things in this time.
parts = [
    dict(type="ShapesDataset", kind=kind, num_images=count, dataset_name=kind, pipeline=_base_.train_pipeline)
    for kind, count in (("phrases", 2000), ("alike", 2000))
]
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=parts))
val_dataloader = dict(dataset=dict(kind="alike"))
test_dataloader = dict(dataset=dict(kind="alike", split="test", num_images=500))
train_cfg = dict(max_epochs=6)
