# A small ReSC that learns generated scenes from scratch in a minute or two on a CPU. Nothing is downloaded.
_base_ = ["../_base_/datasets/shapes.py", "../_base_/schedules/short.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["resc"])

vocabulary = [
    *("red", "green", "blue", "yellow", "circle", "square", "triangle"),
    *("the", "one", "on", "left", "right", "of"),
]
model = dict(
    type="ReSC",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[64.0] * 3, std=[64.0] * 3, bgr_to_rgb=True),
    backbone=dict(
        type="HFBackbone",
        config=dict(
            model_type="resnet",
            layer_type="basic",
            embedding_size=16,
            hidden_sizes=[32],
            depths=[1],
            downsample_in_first_stage=True,
        ),
        norm_eval=False,
    ),
    neck=dict(type="ReSCNeck", in_channels=32, out_channels=48, l2_normalize=False),
    language_model=dict(
        type="HFTextEncoder",
        vocabulary=vocabulary,
        config=dict(
            model_type="bert",
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=128,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        ),
    ),
    bbox_head=dict(
        type="ReSCHead",
        embed_dims=48,
        text_dims=32,
        text_dropout=0.0,
        l2_normalize=False,
        rounds=dict(num_rounds=3, sub_query=dict(type="SubQueryLearner", logit_scale=1.0)),
        # Nine anchors on an 8x8 grid, as in the paper on its 32x32 one. The objects are 14 to 22 pixels wide.
        boxes=dict(
            type="AnchorBoxes",
            anchors=[(48, 48), (48, 24), (24, 48), (32, 32), (32, 16), (16, 32), (18, 18), (10, 10), (5, 5)],
            reference_size=64,
        ),
        round_heads="detached",
    ),
)

train_dataloader = dict(dataset=dict(kind="referring"))
val_dataloader = dict(dataset=dict(kind="referring"))
test_dataloader = val_dataloader
val_evaluator = [dict(type="RefAccuracyMetric")]
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=1)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=4e-3))
randomness = dict(seed=0)
score_threshold = 0.0
