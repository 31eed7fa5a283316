# Table 5's first row on a few crowded scenes.
_base_ = "full.py"

model = dict(bbox_head=dict(dual_queries=False, mask_attention=False))
