# Table 5's MDETR at a small size, with as many queries as the last two rows have in their 20 pairs.
_base_ = "../../_base_/table5_small.py"
custom_imports = dict(imports=["mdetr"])

model = dict(
    type="MDETR",
    **_base_.sizes,
    num_queries=40,
    num_layers=3,
    contrastive_dims=64,
    matcher=_base_.matcher,
    # MDETR's 0.1 for 100 queries would be 0.25 for 40. As in the other rows, this is three times that.
    criterion=dict(no_object_weight=0.75),
)
