# Table 5's third row, small.
_base_ = "full.py"

model = dict(bbox_head=dict(share_positions=False))
