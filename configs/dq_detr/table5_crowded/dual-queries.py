# Table 5's third row on a few crowded scenes.
_base_ = "full.py"

model = dict(bbox_head=dict(share_positions=False))
