# Dual queries and ReSC's rounds on a frozen detector: projects/mmground/bundled/dq-detr-open/README.md.
_base_ = "candidates.py"
custom_imports = dict(imports=["open_vocab"])

proposer = dict(name="google/owlvit-base-patch32", revision="cbc355fb364588351c5d51c7f74465e8e7ec6f72")
width = 96
model = dict(
    type="OpenDQDETR",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[122.771, 116.746, 104.094], std=[68.5, 66.632, 70.323], bgr_to_rgb=True
    ),
    backbone=dict(type="OwlProposer", **proposer),
    neck=dict(type="ProposalNeck", in_channels=768, out_channels=width, dropout=0.1),
    language_model=dict(
        type="RetokenisedTextEncoder",
        name="sentence-transformers/all-MiniLM-L6-v2",
        revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        tokenizer=proposer,
        frozen=True,
        last_layers=5,
    ),
    text_neck=dict(
        type="ExpressionParser",
        with_captions=True,
        text_dims=384,
        embed_dims=width,
        phrase_encoder=dict(type="OwlPhraseEncoder", **proposer),
        place_words=[
            *("left", "right", "top", "bottom", "middle", "center", "centre", "central", "upper", "lower", "far"),
            *("leftmost", "rightmost", "topmost", "bottommost", "uppermost", "highest", "lowest", "most", "-"),
            *("largest", "biggest", "larger", "bigger", "smallest", "smaller"),
        ],
        link_words=["of", "that", "which", "who", "with", "in", "on", "for", "from"],
    ),
    encoder=dict(type="ProposalEncoder", num_proposals=100, num_trained=32, scale=1.5, shift=2.5),
    general_words="owlvit-b32-1",
    bbox_head=dict(
        type="ProposalHead",
        embed_dims=width,
        num_queries=32,
        num_layers=2,
        num_heads=4,
        feedforward_dims=2 * width,
        dropout=0.0,
        temperature=0.1,
        mask_ratio=0.05,
        denoising=None,
        start=dict(type="ProposalQueries", num_heads=4),
        attention=dict(type="TextAttention"),
        refine=dict(type="BoxSampler", channels=16),
        criterion=dict(phrase_weight=1.0, bbox_weight=2.0, iou_weight=2.0),
    ),
    candidates=dict(**_base_.candidates, num_candidates=32),
    subject_head=dict(type="CandidateRounds", in_channels=width, embed_dims=width, dropout=0.1, with_sets=True),
    colour_table="owlvit-b32-1",
    second_look=dict(
        type="SecondLook", name="google/siglip-base-patch16-224", revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
    ),
    calibration=[1.52, 0.6, 0.45, -0.44],  # those of resc-open, with more weight on whether anything fits
    test_cfg=dict(split_lists=True),
)
export_weights_apart = True

# The frozen parts come from the hub by name, so a weights file may leave them out.
weight_keys = dict(missing=["backbone.", "language_model.", "text_neck.phrase_encoder."])
