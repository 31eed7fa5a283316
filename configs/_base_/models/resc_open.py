# ReSC's rounds over the candidates of a frozen open-vocabulary detector: projects/mmground/bundled/resc-open/README.md.
_base_ = "candidates.py"
custom_imports = dict(imports=["open_vocab"])

proposer = dict(name="google/owlvit-base-patch32", revision="cbc355fb364588351c5d51c7f74465e8e7ec6f72")
width = 96
model = dict(
    type="OpenReSC",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[122.771, 116.746, 104.094], std=[68.5, 66.632, 70.323], bgr_to_rgb=True
    ),
    backbone=dict(type="OwlProposer", **proposer),
    language_model=dict(
        type="RetokenisedTextEncoder",
        name="sentence-transformers/all-MiniLM-L6-v2",
        revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        tokenizer=proposer,
        spell_word_end=False,
        frozen=True,
        last_layers=5,
    ),
    text_neck=dict(
        type="ExpressionParser",
        text_dims=384,
        embed_dims=width,
        phrase_encoder=dict(type="OwlPhraseEncoder", **proposer),
        link_words=["of", "that", "which", "who", "with", "in", "on", "for", "from"],
    ),
    encoder=_base_.candidates,
    bbox_head=dict(type="CandidateRounds", in_channels=768, embed_dims=width, num_rounds=3),
    second_look=dict(
        type="SecondLook", name="google/siglip-base-patch16-224", revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
    ),
    calibration=[1.52, 0.34, 0.45, -0.44],  # fitted for the bundled weights; its card says how
)
export_weights_apart = True

# The frozen parts come from the hub by name, so a weights file may leave them out.
weight_keys = dict(missing=["backbone.", "language_model.", "text_neck.phrase_encoder.", "second_look."])
