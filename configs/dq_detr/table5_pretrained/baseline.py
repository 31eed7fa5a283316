# Table 5's first row on generated scenes, from a trained backbone and text encoder.
_base_ = "full.py"

model = dict(bbox_head=dict(dual_queries=False, mask_attention=False))
