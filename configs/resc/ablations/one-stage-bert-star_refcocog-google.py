# One-Stage-BERT*, the baseline of Table 1: the mean of the words, one map, and ReSC's recipe.
_base_ = "../resc_base_refcocog-google.py"

model = dict(
    bbox_head=dict(_delete_=True, type="OneStageHead", num_levels=1, pooling="mean", boxes=_base_.model.bbox_head.boxes)
)
