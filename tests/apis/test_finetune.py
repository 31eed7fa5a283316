"""`mmground finetune` from each bundled model, and the folders that it and `pack` write."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from mmground import GroundingError, GroundingInferencer
from mmground.apis.finetuning import recipe
from mmground.apis.finetuning.data import read_splits
from mmground.bundled.catalog import weights_path
from mmground.cli import main
from mmground.errors import GroundingWarning
from mmground.pictures import scenes

COLOURS = {"kip": "red", "zorb": "blue"}  # names that tell a model nothing
pytestmark = pytest.mark.usefixtures("quick_runner")


@pytest.fixture
def class_data(tmp_path):
    """Ten small pictures in YOLO's layout, with a disc of each class."""
    rng, folder = np.random.default_rng(0), tmp_path / "data"
    folder.mkdir()
    for number in range(10):
        image, lines = Image.new("RGB", (128, 64), "white"), []
        for label, colour in enumerate(COLOURS.values()):
            x, y = 64 * ((label + number) % 2) + rng.integers(4, 30), rng.integers(4, 30)
            ImageDraw.Draw(image).ellipse([x, y, x + 28, y + 28], colour)
            lines.append(f"{label} {(x + 14) / 128} {(y + 14) / 64} {28 / 128} {28 / 64}")
        image.save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text("\n".join(lines))
    (folder / "classes.txt").write_text("\n".join(COLOURS))
    return folder


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """A run of so many epochs, whatever the machine's pace. Its folder is then moved, without the subfolder `run`."""

    def run(data, model, epochs):
        monkeypatch.setattr(recipe, "_MOST_EPOCHS", epochs)
        monkeypatch.setattr(recipe, "_FEWEST_STEPS", 1)
        monkeypatch.setattr(recipe, "_VALIDATIONS", 2)
        assert main(["finetune", str(data), "--out", str(tmp_path / "first"), "--model", model, "--minutes", "60"]) == 0
        folder = shutil.copytree(tmp_path / "first", tmp_path / "moved", ignore=shutil.ignore_patterns("run"))
        shutil.rmtree(tmp_path / "first")
        return folder, json.loads((folder / "model.json").read_text())

    return run


def best_boxes(result):
    return {item["label"]: item["box"] for item in reversed(result["predictions"][0]["predictions"])}


def test_the_open_model_learns_classes_in_any_order_and_keeps_every_other_word(finetune, class_data, open_model):
    folder, manifest = finetune(class_data, "dq-detr-open", 20)
    score = manifest["scores"]["bbox/AP50"]
    assert score["after"] > 90 > score["before"] and manifest["classes"] == {name: name for name in COLOURS}
    assert {path.name for path in folder.iterdir()} == {
        "README.md",
        "config.py",
        "curve.png",
        "model.json",
        "weights.safetensors",
    }
    assert (folder / "weights.safetensors").stat().st_size < 15e6 and len(manifest["encoders"]) == 3

    tuned, image = GroundingInferencer(folder, device="cpu"), class_data / "0.png"
    own = best_boxes(tuned(image, threshold=0))
    assert own["kip"][2] < 66 and own["zorb"][0] > 62
    for classes in (["zorb", "kip"], ["zorb"], ["dog", "zorb"]):
        assert best_boxes(tuned(image, classes=classes, threshold=0))["zorb"] == pytest.approx(own["zorb"], abs=1e-2)
    before, after = (
        each(image, "a ball on the left", threshold=0)["predictions"][0]["predictions"][0]
        for each in (open_model, tuned)
    )
    assert [*after["box"], after["score"]] == pytest.approx([*before["box"], before["score"]], abs=1e-3)


@pytest.mark.parametrize("model", ["dq-detr-tiny", "resc-tiny"])
def test_a_small_model_learns_classes(finetune, class_data, model):
    folder, manifest = finetune(class_data, model, 20)
    assert manifest["scores"]["bbox/AP50"]["after"] > manifest["scores"]["bbox/AP50"]["before"]
    assert set(best_boxes(GroundingInferencer(folder)(class_data / "0.png"))) == set(COLOURS)


@pytest.mark.parametrize(
    ("model", "metric"), [("dq-detr-open", "CMAP50"), ("dq-detr-tiny", "CMAP50"), ("resc-tiny", "Acc@0.5")]
)
def test_each_model_trains_on_captions(finetune, tmp_path, model, metric):
    folder, manifest = finetune(scenes.generate(tmp_path / "scenes", 3, 0), model, 2)
    assert manifest["classes"] is None and f"| {metric} |" in (folder / "README.md").read_text()
    start, tuned = (load_file(weights_path(name)) for name in (model, folder))
    assert any(not value.equal(tuned[key]) for key, value in start.items() if key.startswith("bbox_head."))


def test_the_datas_own_splits_are_used_and_its_test_split_is_not(real_data):
    splits = read_splits(real_data / "BCCD", None, None, None, 0)
    assert (len(splits.train), len(splits.val), splits.classes) == (205, 87, ("Platelets", "RBC", "WBC"))


def test_a_folders_config_is_never_run_and_a_newer_format_is_refused(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    with (folder / "config.py").open("a") as file:
        file.write(f"x = open({str(tmp_path / 'ran')!r}, 'w')\n")
    with pytest.raises(GroundingError, match="plain values"):
        GroundingInferencer(folder)
    assert not (tmp_path / "ran").exists()
    (folder / "model.json").write_text(json.dumps({"format_version": 2, "classes": None, "threshold": 0}))
    with pytest.raises(GroundingError, match="format 2"):
        GroundingInferencer(folder)


def test_weights_under_other_settings_get_a_warning(model_folder):
    with pytest.warns(GroundingWarning, match="num_queries was 8 and is 3"):
        GroundingInferencer("dq-detr_shapes", model_folder, cfg_options={"model.bbox_head.num_queries": 3})
