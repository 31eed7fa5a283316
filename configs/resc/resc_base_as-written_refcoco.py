# ReSC-Base as the paper's text and equations have it, where the authors' code differs. Their weights do not fit it.
_base_ = "resc_base_refcoco.py"

model = dict(
    neck=dict(l2_normalize=False),
    language_model=dict(pool="sum"),
    bbox_head=dict(
        l2_normalize=False,
        rounds=dict(
            sub_query=dict(history="sum", logit_scale=1.0), fusion=dict(with_coordinates=False), refine_last=True
        ),
        diversity_weight=1.0,
        coverage_weight=1.0,
    ),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.0), paramwise_cfg=dict(lr=None))
