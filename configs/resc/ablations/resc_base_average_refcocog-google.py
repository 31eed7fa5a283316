# Table 3, "average vector": the mean of the words in every round.
_base_ = "../resc_base_refcocog-google.py"

model = dict(
    bbox_head=dict(rounds=dict(sub_query=dict(type="AverageSubQuery")), diversity_weight=0.0, coverage_weight=0.0)
)
