# The recipe of the bundled `resc-tiny`: ReSC's rounds between two frozen encoders, trained on a CPU.
_base_ = ["../_base_/datasets/flickr30k_tiny.py", "../_base_/schedules/short.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["resc"])

model = dict(
    type="ReSC",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    backbone=dict(type="HFBackbone", name="facebook/dinov2-small", frozen=True),
    language_model=dict(type="HFTextEncoder", name="sentence-transformers/all-MiniLM-L6-v2", frozen=True),
    neck=dict(
        type="AttentionNeck",
        in_channels=384,
        out_channels=96,
        norm=None,
        l2_normalize=False,
        stride=2,
        attention_layers=2,
        num_heads=3,
    ),
    bbox_head=dict(
        type="ReSCHead",
        embed_dims=96,
        text_dims=384,
        text_hidden_dims=128,
        text_dropout=0.0,
        l2_normalize=False,
        rounds=dict(
            num_rounds=3,
            sub_query=dict(type="SubQueryLearner", logit_scale=1.0),
            fusion=dict(type="SubQueryModulation"),
            refine=dict(type="StripRefine", strip_dims=48),
        ),
        hidden_dims=96,
        norm=None,
        boxes=dict(type="DenseBoxes"),
        diversity_weight=0.0,
        coverage_weight=0.0,
        round_heads="supervised",
    ),
)
weight_keys = dict(missing=["backbone.", "language_model."])

train_cfg = dict(max_epochs=4)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=4e-3, weight_decay=0.1))
val_evaluator = [dict(type="RefAccuracyMetric")]
test_evaluator = val_evaluator
randomness = dict(seed=0)
score_threshold = 0.0
