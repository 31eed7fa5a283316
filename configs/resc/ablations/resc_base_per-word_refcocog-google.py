# Table 3, "per word": a round for each word piece, with shared weights.
_base_ = "../resc_base_refcocog-google.py"

model = dict(
    bbox_head=dict(rounds=dict(sub_query=dict(type="PerWordSubQuery")), diversity_weight=0.0, coverage_weight=0.0)
)
