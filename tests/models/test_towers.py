"""The towers of CLIP, SigLIP and SigLIP 2, and T5's encoder, against transformers' whole models."""

import pytest
import torch

import mmground.register  # noqa: F401
from mmground import GroundingError

# isort: split
from transformers import AutoModel, AutoTokenizer

from mmground.models import HFBackbone, HFTextEncoder
from support.small_encoders import FAMILIES

TEXTS = ["a red dog and two cats", "two cats"]
IDS = [[3, 4, 5, 6, 7, 8, 9, 1], [7, 8, 9, 1]]
PAIRS = [(kind, family) for kind in (HFTextEncoder, HFBackbone) for family in FAMILIES][:-1]


def run(encoder):
    if isinstance(encoder, HFBackbone):
        return encoder(torch.linspace(-1, 1, 3 * 24 * 40).reshape(1, 3, 24, 40))[0]
    tokens = encoder.tokenizer(TEXTS)
    return encoder(tokens.ids, tokens.is_token)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_text_of_a_batch_gets_what_transformers_gives_it_alone(small_encoders, family):
    folder, whole = small_encoders[family]
    encoder = HFTextEncoder(folder).eval()
    for features, ids in zip(run(encoder), IDS, strict=True):
        padded = ids + [0] * (12 - len(ids)) if "siglip" in family else ids
        expected = (whole.encoder if family == "t5" else whole.text_model)(torch.tensor([padded])).last_hidden_state
        torch.testing.assert_close(features[: len(ids)], expected[0, : len(ids)])
    offsets = encoder.tokenizer(TEXTS).offsets[0].tolist()
    assert [TEXTS[0][start:end] for start, end in offsets] == ["a", "red", "dog", "and", "two", "cat", "s", ""]


def test_siglip_reads_lower_case_up_to_its_length(small_encoders):
    tokenizer = HFTextEncoder(small_encoders["siglip"][0]).tokenizer
    assert tokenizer(["Two CATS"]).ids.tolist() == [IDS[1]]
    with pytest.raises(GroundingError, match="13 tokens, past the limit of 12"):
        tokenizer([" ".join(["dog"] * 12)])


@pytest.mark.parametrize("family", ["clip", "siglip", "siglip2"])
@pytest.mark.parametrize(("height", "width"), [(32, 32), (16, 64), (43, 29)])
def test_a_map_holds_transformers_patch_tokens_at_any_size(small_encoders, family, height, width):
    folder, whole = small_encoders[family]
    pixels, rows, columns = torch.randn(2, 3, height, width), height // 8, width // 8
    places = [(y, x) for y in range(rows) for x in range(columns)]
    if family == "siglip2":
        patches = [pixels[..., 8 * y : 8 * y + 8, 8 * x : 8 * x + 8].permute(0, 2, 3, 1).flatten(1) for y, x in places]
        inputs = torch.stack(patches, 1), torch.ones(2, len(places)).long(), torch.tensor([[rows, columns]] * 2)
        tokens = whole.vision_model(*inputs).last_hidden_state
    else:
        tokens = whole.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state
    (level,) = HFBackbone(folder).eval()(pixels)
    assert level.shape == (2, 16, rows, columns)
    cells = torch.stack([level[..., y, x] for y, x in places], 1)
    torch.testing.assert_close(cells, tokens[:, 1:] if family == "clip" else tokens)


@pytest.mark.parametrize(("kind", "family"), PAIRS)
@pytest.mark.parametrize("options", [dict(), dict(pretrained=False), dict(lora=dict(r=2), with_cp=True)])
def test_every_weight_that_trains_gets_a_gradient(small_encoders, kind, family, options):
    """Distributed training stops otherwise."""
    encoder = kind(small_encoders[family][0], **options, **({"last_layers": 2} if kind is HFTextEncoder else {}))
    run(encoder).sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in encoder.parameters())


@pytest.mark.parametrize(("kind", "family"), PAIRS)
def test_lora_starts_as_the_encoder_and_stores_only_adapters(small_encoders, kind, family):
    plain, trained, fresh = (kind(small_encoders[family][0], lora=lora).eval() for lora in (None, dict(r=2), dict(r=2)))
    torch.testing.assert_close(run(trained), run(plain))
    run(trained).sin().sum().backward()
    torch.optim.Adam(trained.parameters(), lr=0.1).step()
    assert not torch.allclose(run(trained), run(plain), atol=1e-2)

    state = trained.state_dict()
    assert [key for key in state if ".lora_" not in key] == ["base_checksum"]
    assert trained.state_dict(keep_vars=True).keys() > dict(trained.named_parameters()).keys()  # what an export reads
    fresh.load_state_dict(state)
    assert torch.equal(run(fresh), run(trained))
    with pytest.raises(RuntimeError, match="Missing key"):
        fresh.load_state_dict({"base_checksum": state["base_checksum"]})


def test_adapters_fit_only_the_weights_that_they_were_trained_on(small_encoders, tmp_path):
    other = AutoModel.from_config(small_encoders["siglip"][1].config)
    other.vision_model.embeddings.patch_embedding.bias.data += 1
    other.save_pretrained(tmp_path)
    state = HFBackbone(small_encoders["siglip"][0], lora=dict(r=2)).state_dict()
    with pytest.raises(GroundingError, match="is not the encoder that these LoRA weights were trained on"):
        HFBackbone(str(tmp_path), lora=dict(r=2)).load_state_dict(state)


def test_random_weights_under_lora_are_stored(small_encoders):
    first, second = (HFBackbone(small_encoders["clip"][0], pretrained=False, lora=dict(r=2)).eval() for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(run(first), run(second))


def test_frozen_stages_get_no_training_adapters(small_encoders):
    backbone = HFBackbone(small_encoders["clip"][0], lora=dict(target_modules=["v_proj"]), frozen_stages=1)
    trained = {key.partition(".lora_")[0] for key, weight in backbone.named_parameters() if weight.requires_grad}
    assert trained == {"model.encoder.layers.1.self_attn.v_proj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(lora=dict(rank=4)), "not `rank`"),
        (dict(lora=dict(r=0)), "lora: `r`"),
        (dict(lora=dict(target_modules=["q_proj", "value"])), "no `value`; its linear layers are fc1, fc2, k_proj"),
        (dict(lora=dict(r=4), frozen=True), "set frozen=False"),
        (dict(config=dict(intermediate_size=8)), "do not fit `config`"),
    ],
)
def test_settings_that_cannot_work_are_refused(small_encoders, options, message):
    with pytest.raises(GroundingError, match=message):
        HFBackbone(small_encoders["clip"][0], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224", "google-t5/t5-small"]
)
@torch.no_grad()
def test_the_published_models(name):
    texts = ["Two  dogs, and a man\u2019s red T-shirt.", "a cat"]
    plain = [text.replace("\u2019", "'") for text in texts]
    encoder, whole = HFTextEncoder(name, frozen=True), AutoModel.from_pretrained(name)
    tokens = encoder.tokenizer(texts)
    covered = {index for start, end in tokens.offsets[0].tolist() for index in range(start, end)}
    assert {index for index, letter in enumerate(texts[0]) if letter.isalpha()} <= covered
    assert all(texts[0][index] != " " for index in covered)
    if "siglip-" in name:
        pytest.importorskip("sentencepiece", reason="transformers' own tokenizer of SigLIP needs it")
    theirs = AutoTokenizer.from_pretrained(name)
    for text, features, is_token in zip(plain, encoder(tokens.ids, tokens.is_token), tokens.is_token, strict=True):
        if "siglip" in name:
            expected = whole.text_model(
                torch.tensor([theirs(text.lower(), padding="max_length", max_length=64).input_ids])
            )
        else:
            expected = whole.encoder(torch.tensor([theirs(text).input_ids]))
        torch.testing.assert_close(features[is_token], expected[0][0, : is_token.sum()], atol=1e-4, rtol=1e-4)
    if "siglip" in name:
        pixels = torch.randn(1, 3, 96, 160)
        expected = whole.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state
        torch.testing.assert_close(HFBackbone(name, frozen=True)(pixels)[0].flatten(2).transpose(1, 2), expected)
