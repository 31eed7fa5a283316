# A small DQ-DETR that learns generated scenes from scratch in a few minutes on a CPU. Nothing is downloaded.
_base_ = [
    "../_base_/models/dq-detr_tiny.py",
    "../_base_/datasets/shapes.py",
    "../_base_/schedules/short.py",
    "../_base_/default_runtime.py",
]

vocabulary = [
    *("red", "green", "blue", "yellow", "circle", "square", "triangle", "circles", "squares", "triangles", "two"),
    *("three", "four", "the", "and", "with", "one", "on", "left", "right", "of", "find", "we", "see", "look", "at"),
]
model = dict(
    backbone=dict(
        _delete_=True,
        type="HFBackbone",
        config=dict(
            model_type="resnet",
            layer_type="basic",
            embedding_size=24,
            hidden_sizes=[48],
            depths=[1],
            downsample_in_first_stage=True,
        ),
        norm_eval=False,
    ),
    language_model=dict(
        _delete_=True,
        type="HFTextEncoder",
        vocabulary=vocabulary,
        config=dict(
            model_type="bert",
            hidden_size=48,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=96,
            max_position_embeddings=128,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        ),
    ),
    neck=dict(in_channels=48, out_channels=64, num_heads=(0,)),
    encoder=dict(embed_dims=64, num_heads=2, feedforward_dims=128, text_dropout=0.0),
    bbox_head=dict(embed_dims=64, num_heads=2, feedforward_dims=128, num_queries=8),
)
weight_keys = dict(missing=[])

train_dataloader = dict(dataset=dict(num_images=2000))
train_cfg = dict(max_epochs=1)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=4e-3))
randomness = dict(seed=0)
score_threshold = 0.5
