"""A class that is longer than OWL-ViT's text encoder reads at once."""

import numpy as np
import torch
from skimage import data
from torch.nn import functional as F

from mmground.scoring.boxes import box_iou

FIRST = "brown dog that is running across the green lawn without any leash on"  # 13 tokens
REST = "while two children watch"


@torch.no_grad()
def test_a_long_class_is_the_mean_of_its_windows_by_their_lengths(open_model):
    finder = open_model.model.text_neck
    encoder, tokens = finder.phrase_encoder, finder.tokenizer([f"{FIRST} {REST}", FIRST, REST, "dog"])
    assert tokens.is_word.sum(1).tolist() == [17, encoder.max_tokens, 4, 1]
    vectors = encoder(tokens.ids, tokens.is_word, torch.ones(4, 1, dtype=torch.bool))[:, :-1]
    torch.testing.assert_close(vectors[0], F.normalize(13 * vectors[1] + 4 * vectors[2], dim=0))
    torch.testing.assert_close(vectors[3], finder.vectors_of(["dog"], True)[0, :-1])


def test_a_long_description_finds_its_thing(open_model):
    """The boxes are model-labelled."""
    things = {
        "small cup that is filled with hot dark coffee and has a handle on the side that faces us": (170, 15, 412, 305),
        "shiny metal spoon that somebody has put down after stirring, and that has not been washed yet": (
            (322, 65, 425, 328)
        ),
    }
    found = open_model(data.coffee(), classes=dict(zip(things, things, strict=True)), threshold=0)["predictions"][0]
    for text, box in things.items():
        best = next(item for item in found["predictions"] if item["label"] == text)
        assert box_iou(np.array([best["box"]]), np.array([box])) > 0.5
