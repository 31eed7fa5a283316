"""A text as word processors and phones write it is read as the plain one."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from mmground.decoding.typography import read_plain_typography
from mmground.formats.class_lists import name_key
from mmground.spans import find_phrase, plain_text
from mmground.toolkit.inference.postprocessing.tiled_inference import stated_count

TWINS = {
    "'": "\u2019\u2018\u02bc\u00b4\u2032\uff07",
    '"': "\u201c\u201d\u201e\u00ab",
    "-": "\u2010\u2011\u2013\u2014\u2212",
    " ": "\u00a0\u2009\u202f\u3000",
    "h": "\uff48",
    "fi": "\ufb01",
}
PLAIN = 'the woman\'s "fine" t-shirt and her hat'


def typed(seed):
    rng, text = np.random.default_rng(seed), PLAIN
    for plain, twins in TWINS.items():
        text = text.replace(plain, rng.choice([plain, *twins]))
    place = rng.integers(1, 10)
    return text[:place] + rng.choice(["\u00ad", "\u200b", "\ufeff", "\u200e"]) + text[place:]


@pytest.mark.parametrize("seed", range(30))
def test_tokens_are_those_of_the_plain_text_and_offsets_those_of_the_typed_one(open_model, seed):
    tokens = open_model.model.tokenizer([PLAIN, text := typed(seed)])
    assert tokens.ids[0].tolist() == tokens.ids[1].tolist()
    words = [[plain_text(each[a:b]) for a, b in row] for each, row in zip((PLAIN, text), tokens.offsets, strict=True)]
    assert words[0] == words[1] and plain_text(text) == PLAIN


def test_a_tokenizer_and_plain_text_agree_on_every_mark():
    read_plain_typography(tokenizer := Tokenizer(models.BPE()))
    text = "".join(map(chr, [*range(32, 0x300), *range(0x2000, 0x2070), *range(0xFF00, 0xFF60)])) + " it`s"
    assert tokenizer.normalizer.normalize_str(text) == plain_text(text) and plain_text(text).endswith("it's")


def test_counts_phrases_and_class_names_are_read_alike():
    assert stated_count("two\u00a0cats") == 2
    assert find_phrase("a t\u2011shirt", "t-shirt") == (2, 9)
    assert name_key("Chef\u2019s\u00a0hat") == name_key("chef's_hat")


def test_a_possessive_finds_what_is_owned_however_it_is_typed(open_model):
    from skimage.data import astronaut

    texts = ["the woman's helmet", "the woman\u2019s helmet", "the\u00a0woman\u02bcs hel\u00admet"]
    results = open_model(astronaut(), texts)["predictions"]
    for text, result in zip(texts, results, strict=True):
        (found,) = result["predictions"]
        assert (found["phrase"], found["spans"]) == (text, [[0, len(text)]])
        assert found["box"] == pytest.approx([275, 342, 505, 512], abs=15)
        assert found["score"] == pytest.approx(results[0]["predictions"][0]["score"], abs=1e-4)
