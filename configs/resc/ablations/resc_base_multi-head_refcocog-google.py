# Table 3, "multi-head attention": a weighting for each round, from the words alone.
_base_ = "../resc_base_refcocog-google.py"

model = dict(bbox_head=dict(rounds=dict(sub_query=dict(type="MultiHeadSubQuery"))))
