# Table 3, "single-head attention": one weighting of the words, from the words alone.
_base_ = "../resc_base_refcocog-google.py"

model = dict(
    bbox_head=dict(rounds=dict(sub_query=dict(type="SingleHeadSubQuery")), diversity_weight=0.0, coverage_weight=0.0)
)
