# The paper's base setting with Swin-T in place of the ResNet. The paper has no such row.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

start = "https://github.com/SwinTransformer/storage/releases/download/v1.0.0/swin_tiny_patch4_window7_224.pth"
model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinTransformer",
        embed_dims=96,
        depths=(2, 2, 6, 2),
        num_heads=(3, 6, 12, 24),
        window_size=7,
        drop_path_rate=0.2,
        out_indices=(3,),
        convert_weights=True,
        init_cfg=dict(type="Pretrained", checkpoint=start),
    ),
    neck=dict(in_channels=[768]),
)

# As Swin is usually trained: no weight decay on its position biases, or on any norm.
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(relative_position_bias_table=dict(decay_mult=0.0)), norm_decay_mult=0.0)
)
