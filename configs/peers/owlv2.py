# OWLv2 B/16 (Minderer et al., 2023). Its released weights are untried here: docs/model-zoo.md.
_base_ = ["../_base_/datasets/flickr30k_test.py", "../_base_/default_runtime.py"]
custom_imports = dict(imports=["open_vocab"])

peer = "google/owlv2-base-patch16-ensemble"
model = dict(type="ZeroShotPeer", name=peer, test_cfg=dict(split_lists=True))
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="HFImageProcessor", name=peer),
    dict(type="LoadAnnotations"),
    dict(type="PackGroundingInputs"),
]
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_evaluator = [dict(type="CMAPMetric", allow_given_phrases=True), dict(type="PhraseRecallMetric")]
score_threshold = 0.1
