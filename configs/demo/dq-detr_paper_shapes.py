# DQ-DETR as the paper has it, at a size that learns the generated scenes on a CPU: learned queries, anchor attention,
# denoising, and an encoder that updates the image. Nothing is downloaded.
_base_ = "dq-detr_shapes.py"

sizes = dict(embed_dims=64, num_heads=2, feedforward_dims=128, dropout=0.0)
model = dict(
    neck=dict(_delete_=True, type="ChannelMapper", in_channels=[48], out_channels=64, kernel_size=1, act_cfg=None),
    encoder=dict(_delete_=True, type="JointEncoder", num_layers=2, text_dropout=0.0, **sizes),
    bbox_head=dict(
        _delete_=True,
        type="DualQueryHead",
        num_queries=12,
        num_layers=3,
        denoising=dict(num_groups=2),
        **sizes,
    ),
)

train_dataloader = dict(dataset=dict(num_images=4000))
train_cfg = dict(max_epochs=3)
