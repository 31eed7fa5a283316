# Table 3, "spatial-independent": each cell has a sub-query of its own.
_base_ = "learner.py"

model = dict(bbox_head=dict(rounds=dict(sub_query=dict(type="SpatialSubQuery"))))
