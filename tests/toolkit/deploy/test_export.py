import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from mmground import GroundingInferencer
from mmground.errors import GroundingError
from mmground.toolkit.cli import main
from mmground.toolkit.deploy.export.bundle import FILES, export_model
from mmground.toolkit.deploy.export.preprocessing import describe_preprocessing
from mmground.toolkit.inference.preprocessing import ImagePreprocessor

TEXTS = ["the red circle", "Two  BLUE squares, [SEP] and a zigzag"]
# The example must run where only its four libraries are installed.
WITHOUT_THE_STACK = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "mmground", "mmdet", "mmcv", "mmengine", "transformers", "cv2", "onnx"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def picture(width, height):
    blocks = np.random.default_rng(0).integers(0, 256, (9, 13, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def pipeline(*steps):
    return {"test_dataloader.dataset.pipeline": [*steps, dict(type="PackGroundingInputs")]}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("dq-detr", dict(type="Resize", scale=(133, 80), keep_ratio=True, backend="pillow")),
        ("resc", dict(type="Letterbox", size=64)),
    ],
)
def test_the_example_answers_as_the_inferencer_does(name, step, build, saved, repo, tmp_path, capsys):
    model, cfg = build(name, pipeline(step))
    arguments = ["export", *saved(model, cfg), "--out", str(tmp_path / "modèle")]
    assert main(arguments) == 0
    assert capsys.readouterr().out.count("of PyTorch (limit 0.001)") == 2
    assert sorted(path.name for path in (tmp_path / "modèle").glob("[!.]*")) == sorted(FILES)

    photo = tmp_path / "photo.png"
    picture(150, 101).save(photo)
    command = [sys.executable, "-c", WITHOUT_THE_STACK, repo / "examples/onnx/ground.py", tmp_path / "modèle", photo]
    lines = subprocess.run([*command, *TEXTS], capture_output=True, text=True, check=True).stdout.splitlines()
    expected = GroundingInferencer.from_model(model, cfg)(photo, TEXTS, threshold=0)["predictions"]
    for line, wanted in zip(lines, expected, strict=True):
        for found, item in zip(json.loads(line)["predictions"], wanted["predictions"], strict=True):
            assert found["box"] == pytest.approx(item["box"], abs=0.1)
            assert found["score"] == pytest.approx(item["score"], abs=1e-3)
            assert found["phrase"] == item["phrase"]
    blank = subprocess.run([*command, " "], capture_output=True, text=True)
    assert (blank.returncode, "blank" in blank.stderr) == (2, True)

    (tmp_path / "modèle/preprocessing.json").write_text("edited")
    assert main(arguments) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(150, 101), (37, 90), (500, 333)])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        [dict(type="Letterbox", size=64)],
        [dict(type="Letterbox", size=256)],
        [dict(type="Resize", scale=(64, 48), keep_ratio=False)],
        [dict(type="Resize", scale=(133, 80), keep_ratio=True, backend="pillow")],
        [dict(type="Resize", scale=(56, 56), keep_ratio=False, backend="pillow", interpolation="bicubic")],
    ],
)
def test_the_example_prepares_an_image_as_the_pipeline_does(steps, size, resc, repo):
    model, cfg = resc
    cfg.merge_from_dict(pipeline(*steps))
    image = picture(*size)
    expected = ImagePreprocessor(cfg, model)(np.array(image))
    prepare = runpy.run_path(str(repo / "examples/onnx/ground.py"))["prepare"]
    pixels, scale, offset = prepare(image, describe_preprocessing(model, cfg))
    assert np.abs(pixels - expected.pixels.numpy()).max() <= 1.01 / 64  # one grey level
    assert scale == pytest.approx(expected.metainfo.get("scale_factor", (1, 1)))
    assert offset == pytest.approx(expected.metainfo.get("pad_offset", (0, 0)))


@pytest.fixture(scope="module")
def resc(build):
    return build("resc")


def test_the_papers_dq_detr_exports(build, paper_switches, tmp_path):
    checks = export_model(*build("dq-detr", paper_switches), tmp_path)
    assert [check.error < 1e-4 for check in checks] == [True, True]


TINY_HEAD = {"boxes": dict(_delete_=True, type="DenseBoxes"), "rounds.refine": dict(type="StripRefine", strip_dims=16)}
MULTI_SCALE = {
    "model.backbone.config.hidden_sizes": [32, 48],
    "model.backbone.config.depths": [1, 1],
    "model.backbone.out_indices": (1, 2),
    "model.neck": dict(_delete_=True, type="ChannelMapper", in_channels=[32, 48], out_channels=64, kernel_size=1),
    "model.encoder": dict(
        _delete_=True, type="MultiScaleEncoder", embed_dims=64, num_layers=1, feedforward_dims=64, num_levels=2
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        TINY_HEAD,
        pytest.param({"conv_lstm": True}, marks=pytest.mark.slow),
        pytest.param({"rounds.sub_query.type": "SpatialSubQuery"}, marks=pytest.mark.slow),
        pytest.param({"rounds.fusion": dict(type="ConcatConvFusion")}, marks=pytest.mark.slow),
    ],
)
def test_variants_of_resc_export(options, build, tmp_path):
    options = {f"model.bbox_head.{key}": value for key, value in options.items()}
    checks = export_model(*build("resc", {**options, "model.test_cfg": dict(boxes_per_query=3)}), tmp_path)
    assert all(check.error <= 1e-3 for check in checks)


@pytest.mark.slow
def test_the_multi_scale_encoder_exports(build, paper_switches, tmp_path):
    head = {key: value for key, value in paper_switches.items() if "bbox_head" in key}
    assert all(check.error <= 1e-3 for check in export_model(*build("dq-detr", {**head, **MULTI_SCALE}), tmp_path))


def test_a_frozen_size_is_caught_and_nothing_is_written(build, tmp_path):
    class Frozen(torch.nn.Module):
        def forward(self, cells):
            return cells * int(cells.shape[-1])

    model, cfg = build("resc")
    model.neck.merge = Frozen()
    with pytest.raises(GroundingError, match="differs from PyTorch's"):
        export_model(model, cfg, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_exported_is_named(build, tmp_path, capsys):
    per_word = {"model.bbox_head.rounds.sub_query": dict(_delete_=True, type="PerWordSubQuery")}
    with pytest.raises(GroundingError, match="one round per word"):
        export_model(*build("resc", {**per_word, "model.bbox_head.round_heads": None}), tmp_path)
    with pytest.raises(GroundingError, match="the test pipeline has Letterbox, Pad"):
        export_model(
            *build("resc", pipeline(dict(type="Letterbox", size=64), dict(type="Pad", size=(96, 96)))), tmp_path
        )
    assert main(["export", "--model", "resc_shapes", "--out", str(tmp_path / "out")]) == 2
    assert "--weights" in capsys.readouterr().err
    assert main(["export", "--model", "resc_shapes", "--out", str(tmp_path / "model.onnx")]) == 2
    assert "names a folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
