# Table 5's third row on generated scenes, from a trained backbone and text encoder.
_base_ = "full.py"

model = dict(bbox_head=dict(share_positions=False))
