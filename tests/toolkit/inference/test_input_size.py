"""`--size N`."""

import json

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.dataset import Compose

from mmground import GroundingError
from mmground.toolkit.cli import main
from mmground.toolkit.inference.preprocessing import set_input_size
from mmground.utils.configs import config_scope, image_transforms

GRID = dict(type="ResizeToGrid", long_side=768, min_short_side=512)


def resized(step, size, width, height):
    import mmground.register  # noqa: F401

    cfg = Config(dict(test_pipeline=[dict(type="LoadImageFromFile"), step]))
    set_input_size(cfg, size)
    with config_scope(cfg):
        return Compose(image_transforms(cfg))({"img": np.zeros((height, width, 3), np.uint8)})["img"].shape[1::-1]


@pytest.mark.parametrize(
    ("step", "size", "image", "expected"),
    [
        (GRID, None, (640, 480), (768, 576)),
        (GRID, 768, (1280, 720), (768, 512)),
        (GRID, 384, (640, 480), (384, 288)),
        (GRID, 384, (100, 1000), (256, 384)),
        (GRID, 32, (640, 480), (32, 32)),
        (dict(type="Resize", scale=(1280, 800), keep_ratio=True), 640, (400, 400), (400, 400)),
        (dict(type="Resize", scale=(1280, 800), keep_ratio=True), 640, (2000, 1000), (640, 320)),
        (dict(type="Resize", scale=256), 128, (640, 480), (128, 128)),
    ],
)
def test_both_sides_shrink_in_proportion(step, size, image, expected):
    assert resized(step, size, *image) == expected


@pytest.mark.parametrize("size", [0, 400, 800, 384.0, "384"])
def test_another_size_is_refused(size):
    with pytest.raises(GroundingError, match="a multiple of 32 up to this model's 768"):
        resized(GRID, size, 640, 480)


def test_a_model_with_anchors_in_pixels_is_refused():
    with pytest.raises(GroundingError, match="this model has one input size"):
        resized(dict(type="Letterbox", size=256), 128, 640, 480)


def test_the_commands_and_python_agree(model_files, make_inferencer, photo, tmp_path, capsys):
    model = ["--model", str(model_files["dq-detr"][0]), "--weights", str(model_files["dq-detr"][1])]
    assert main(["export", *model, "--size", "32", "--out", str(tmp_path / "small")]) == 0
    small, usual = make_inferencer("dq-detr", size=32), make_inferencer("dq-detr")
    assert (small.input_side, usual.input_side) == (32, 64)
    wanted, other = (each(photo, "a circle")["predictions"][0]["predictions"][0]["box"] for each in (small, usual))
    assert wanted != pytest.approx(other, abs=0.1)
    for options in ([*model, "--size", "32"], ["--model", str(tmp_path / "small")]):
        capsys.readouterr()
        assert main(["infer", str(photo), "a circle", "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["predictions"][0]["box"] == pytest.approx(wanted, abs=0.1)
