import pytest
import torch

import mmground.register  # noqa: F401
from mmground import GroundingError

# isort: split
from mmengine.model import Sequential
from transformers import AutoModel

from mmground.models import HFBackbone, HFTextEncoder

MINI = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)


@pytest.mark.parametrize(("kind", "name"), [(HFTextEncoder, MINI), (HFBackbone, "facebook/dinov2-small")])
def test_pretrained_weights_survive_init_weights(kind, name):
    encoder = kind(name)
    Sequential(encoder).init_weights()
    published = AutoModel.from_pretrained(name).state_dict()
    assert all(torch.equal(value, published[key]) for key, value in encoder.model.state_dict().items())


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-uncased"])
def test_offsets_cover_the_characters_as_typed(name):
    encoder = HFTextEncoder(name, config=SMALL, pretrained=False)
    assert encoder.tokenizer.max_tokens == 512
    text = "Two  Zürich okapis 🐕 [SEP] </s>"
    tokens = encoder.tokenizer([text, "a dog"])
    covered = {index for start, end in tokens.offsets[0].tolist() for index in range(start, end)}
    assert covered == {index for index, character in enumerate(text) if character != " "}
    assert tokens.is_word[1].nonzero()[:, 0].tolist() == [1, 2]
    assert (tokens.ids[0] == tokens.ids[1, 3]).sum() == 1  # a typed separator is not the special token
    assert encoder(tokens.ids, tokens.is_token).shape == (*tokens.ids.shape, 16)


def test_long_and_blank_texts_are_refused_or_counted():
    options = dict(vocabulary=["dog"], config=dict(SMALL, model_type="bert"), max_tokens=5)
    with pytest.raises(GroundingError, match="b: the caption has 6 tokens, past the limit of 5"):
        HFTextEncoder(**options).tokenizer(["dog", "dog " * 4], ["a", "b"])
    with pytest.raises(GroundingError, match="blank"):
        HFTextEncoder(**options).tokenizer([" \t"])
    cutting = HFTextEncoder(**options, truncate=True).tokenizer
    assert cutting(["dog", "dog " * 4]).is_word.sum(1).tolist() == [1, 3]
    assert cutting.num_truncated == 1


def test_backbones_give_maps():
    vit = HFBackbone(config=dict(SMALL, model_type="dinov2", patch_size=14, image_size=28), out_indices=(1, -1))
    assert [level.shape for level in vit(torch.zeros(2, 3, 42, 70))] == [(2, 16, 3, 5)] * 2
    resnet = HFBackbone(config=dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    assert resnet(torch.zeros(2, 3, 32, 64))[0].shape == (2, 16, 4, 8)


def test_frozen_stages_of_a_hub_backbone():
    config = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    backbone = HFBackbone(config=config, frozen_stages=1)
    trained = {name.split(".layers")[0] for name, value in backbone.named_parameters() if value.requires_grad}
    assert trained == {"model.encoder.stages.1"}
    with pytest.raises(GroundingError, match="frozen_stages=3"):
        HFBackbone(config=config, frozen_stages=3)
