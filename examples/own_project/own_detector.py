# The project's own detector around DualQueryHead, scored by CMAPMetric, under mmengine's own Runner.
_base_ = ["shipped/_base_/datasets/shapes.py", "shipped/_base_/schedules/short.py"]
custom_imports = dict(imports=["my_parts"])
default_scope = "mmdet"

width = 64
model = dict(
    type="EncoderlessGrounder",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[64.0] * 3, std=[64.0] * 3, bgr_to_rgb=True),
    backbone=dict(type="PlainConvNet", width=width),
    text_encoder=dict(
        type="HFTextEncoder",
        vocabulary=["the", "and", "red", "green", "blue", "yellow", "circle", "square", "triangle"],
        config=dict(
            model_type="bert", hidden_size=width, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
        ),
    ),
    head=dict(type="DualQueryHead", embed_dims=width, num_queries=8, num_layers=2, num_heads=4, feedforward_dims=128),
)

val_evaluator = dict(_delete_=True, type="CMAPMetric")
test_evaluator = val_evaluator
train_cfg = dict(max_epochs=2)
