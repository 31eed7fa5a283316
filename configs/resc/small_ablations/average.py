# Table 3, "average vector": the mean of the words in every round.
_base_ = "learner.py"

model = dict(
    bbox_head=dict(
        rounds=dict(sub_query=dict(_delete_=True, type="AverageSubQuery")), diversity_weight=0.0, coverage_weight=0.0
    )
)
