"""The bundled models on a real photograph. Their encoders come from the Hugging Face hub."""

import argparse
import importlib
import inspect
import json

import pytest
from PIL import Image

from mmground import GroundingInferencer
from mmground.cli import main

TEXT = "A smiling woman in an orange suit stands next to a flag."
SUIT = (20, 150, 365, 512)  # model-labelled, on scikit-image's 512x512 astronaut
WOMAN = (20, 15, 365, 512)


def iou(a, b):
    overlap = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return overlap / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - overlap)


@pytest.fixture(scope="module")
def astronaut():
    return pytest.importorskip("skimage.data").astronaut()


@pytest.mark.parametrize("model", ["dq-detr-tiny", "resc-tiny"])
def test_a_bundled_model_grounds_given_phrases(model, astronaut):
    inferencer = GroundingInferencer(model, device="cpu")
    phrases = ["A smiling woman", "an orange suit"]
    (result,) = inferencer(astronaut, TEXT, phrases, threshold=0)["predictions"]
    woman, suit = (given["boxes"][0] for given in result["phrases"])
    assert iou(woman, WOMAN) >= 0.5
    assert iou(suit, SUIT) >= 0.5


@pytest.mark.parametrize("command", ["infer", "predict", "export", "benchmark", "label", "serve", "finetune"])
def test_every_command_and_python_default_to_the_open_model(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"mmground.cli.{command}").add_arguments(parser)
    assert parser.get_default("model") == "dq-detr-open"
    assert inspect.signature(GroundingInferencer).parameters["model"].default == "dq-detr-open"


def test_the_default_model_extracts_phrases_in_one_line(astronaut, tmp_path, capsys):
    Image.fromarray(astronaut).save(tmp_path / "astronaut.png")
    assert main(["infer", str(tmp_path / "astronaut.png"), TEXT, "--json", "--out-dir", str(tmp_path / "out")]) == 0
    best = json.loads(capsys.readouterr().out)["predictions"][:3]
    assert any("woman" in item["phrase"] and iou(item["box"], WOMAN) >= 0.5 for item in best)
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 1
