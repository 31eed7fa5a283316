# MM-Grounding-DINO (Zhao et al., 2024). Its released weights are untried here: docs/model-zoo.md.
_base_ = ["../_base_/datasets/flickr30k_test.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["open_vocab"])

peer = "openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_v3det"
model = dict(type="ZeroShotPeer", name=peer)
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="HFImageProcessor", name=peer),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
score_threshold = 0.3
