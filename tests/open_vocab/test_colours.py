"""dq-detr-open's colour check, on a red cup and a copy with red and blue exchanged. The boxes are model-labelled."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from skimage import data

from mmground import GroundingError
from open_vocab.colours import FINGERPRINT, TABLES, ColourCheck, box_means

RED = data.coffee()[:, 110:470]
PAIR = np.pad(np.concatenate([RED, RED[..., ::-1]], 1), ((0, 140), (0, 0), (0, 0)), constant_values=255)


def cups(model, image, text):
    """The places of the cups that get a box, from the left."""
    items = model(image, text)["predictions"][0]["predictions"]
    return sorted(int(item["box"][0] + item["box"][2]) // 720 for item in items if "cup" in item["phrase"])


@pytest.mark.parametrize("sentence", ["A spoon lies beside a {} cup.", "the {} cup", "all {} cups"])
@pytest.mark.parametrize(("colour", "places"), [("blue", [1]), ("green", []), ("purple", [])])
def test_only_a_cup_of_that_colour_gets_a_box(open_model, sentence, colour, places):
    assert cups(open_model, PAIR, sentence.format(colour)) == places


def test_one_of_several_colours_is_enough(open_model):
    assert cups(open_model, data.coffee(), "A spoon lies beside a green or red cup.") == [0]


@pytest.mark.parametrize(
    ("text", "is_checked"),
    [("A green helmet lies here.", True), ("A black woman smiles.", False), ("She holds an orange.", False)],
)
def test_it_checks_no_person_and_no_noun(open_model, monkeypatch, text, is_checked):
    def scores():
        return [
            item["score"] for item in open_model(data.astronaut(), text, threshold=0)["predictions"][0]["predictions"]
        ]

    checked = scores()
    monkeypatch.setattr(ColourCheck, "forward", lambda *given: torch.ones_like(given[-1][..., 0]))
    assert (checked != scores()) == is_checked


@pytest.mark.parametrize("seed", range(5))
def test_a_box_takes_the_mean_of_the_cells_that_propose_it(seed):
    generator = torch.Generator().manual_seed(seed)
    values, corner = torch.randn(1, 3, 4, generator=generator), torch.rand(2, generator=generator) / 4
    box = torch.cat([corner, corner + 0.2])
    means = box_means(values, torch.stack([box, box + 0.5, box])[None], torch.stack([box, box + 0.5, box + 0.25])[None])
    torch.testing.assert_close(means[0], torch.stack([values[0, ::2].mean(0), values[0, 1], torch.zeros(4)]))


def test_a_table_fits_only_its_own_detector(open_model, monkeypatch):
    parser = open_model.model.text_neck
    assert ColourCheck("owlvit-b32-1", parser).fits
    embed = parser.phrase_encoder.embed
    monkeypatch.setattr(parser.phrase_encoder, "embed", lambda ids: embed(ids) + 1e-4)
    assert not ColourCheck("owlvit-b32-1", parser).fits
    with pytest.raises(GroundingError, match="one of owlvit-b32-1"):
        ColourCheck("../weights", parser)


@pytest.mark.slow
def test_the_tool_writes_such_a_table(repo, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(PAIR).save(photos / "pair.png")
    subprocess.run([sys.executable, repo / "tools/make_colour_table.py", photos, "--out", tmp_path / "t"], check=True)
    made, shipped = load_file(tmp_path / "t"), load_file(TABLES["owlvit-b32-1"])
    assert {key: row.shape for key, row in made.items()} == {key: row.shape for key, row in shipped.items()}
    assert made[FINGERPRINT].equal(shipped[FINGERPRINT]) and made["red"].isfinite().all()
