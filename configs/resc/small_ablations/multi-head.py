# Table 3, "multi-head attention": a weighting for each round, from the words alone.
_base_ = "learner.py"

model = dict(bbox_head=dict(rounds=dict(sub_query=dict(type="MultiHeadSubQuery"))))
