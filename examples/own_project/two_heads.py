# Both heads under the project's own detector, on mmdet's ODVGDataset, with SigLIP's text tower and LoRA.
_base_ = ["shipped/_base_/schedules/short.py", "shipped/_base_/default_runtime.py"]
custom_imports = dict(imports=["my_parts"])

width = 64
model = dict(
    type="TwoHeadGrounder",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[64.0] * 3, std=[64.0] * 3, bgr_to_rgb=True),
    backbone=dict(type="PlainConvNet", width=width),
    text_encoder=dict(
        type="HFTextEncoder", name="google/siglip-base-patch16-224", lora=dict(r=4, target_modules=["q_proj", "v_proj"])
    ),
    head=dict(type="DualQueryHead", embed_dims=width, num_queries=8, num_layers=2, num_heads=4, feedforward_dims=128),
    resc_head=dict(
        type="ReSCHead", embed_dims=width, text_dims=width, boxes=dict(anchors=[(20, 20)], reference_size=64)
    ),
)

pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="PackGroundingInputs")]
toy = dict(type="ODVGDataset", data_root="data/toy", data_prefix=dict(img=""), return_classes=True, pipeline=pipeline)
train_dataloader = dict(batch_size=8, sampler=dict(type="DefaultSampler"), dataset=dict(toy, ann_file="train.jsonl"))
val_dataloader = dict(
    batch_size=8,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(toy, ann_file="val.jsonl", test_mode=True),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="PhraseRecallMetric")
test_evaluator = val_evaluator
train_cfg = dict(max_epochs=2)
