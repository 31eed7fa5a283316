# Table 5, first row: one query finds both the box and the phrase, and sees the whole text.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

model = dict(bbox_head=dict(dual_queries=False, mask_attention=False))
