# Table 5's third row on generated scenes.
_base_ = "full.py"

model = dict(bbox_head=dict(share_positions=False))
