# Table 5, second row: the single query gets mask-guided attention.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

model = dict(bbox_head=dict(dual_queries=False))
