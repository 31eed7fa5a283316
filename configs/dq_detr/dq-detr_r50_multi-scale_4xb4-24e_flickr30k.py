# Four feature levels, at strides 8 to 64, in place of the stride-32 map.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

model = dict(
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(in_channels=[512, 1024, 2048], num_outs=4, norm_cfg=dict(type="GN", num_groups=32)),
    encoder=dict(type="MultiScaleEncoder", num_levels=4, feedforward_dims=1024),
)
