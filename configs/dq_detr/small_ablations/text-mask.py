# Table 5's second row, small.
_base_ = "full.py"

model = dict(bbox_head=dict(dual_queries=False))
