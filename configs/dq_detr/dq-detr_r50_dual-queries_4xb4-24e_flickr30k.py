# Table 5, third row: dual queries that share neither anchor nor mask.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

model = dict(bbox_head=dict(share_positions=False))
