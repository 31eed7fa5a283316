"""A threshold for each class."""

import json
import shutil

import pytest

from mmground import GroundingInferencer
from mmground.toolkit.cli import main
from mmground.toolkit.inference.thresholds import Thresholds, settle

OWN, ASKED = {"a red cup": 0.7}, {"cup": "red cup", "dog": "dog"}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (None, Thresholds(0.35, {"cup": 0.7})),
        (0.1, Thresholds(0.1)),
        ({"Dog": 0.5}, Thresholds(0.35, {"cup": 0.7, "dog": 0.5})),
        ({"*": 0.1, "dog": 0.0}, Thresholds(0.1, {"dog": 0.0})),
    ],
)
def test_a_given_threshold_comes_before_the_classes_own_and_that_before_the_models(given, wanted):
    assert settle(given, 0.35, OWN, ASKED) == wanted


def test_a_folders_thresholds_and_named_ones_hold_in_python_and_in_the_commands(model_folder, blocks, tmp_path, capsys):
    folder, photo = shutil.copytree(model_folder, tmp_path / "model"), str(tmp_path / "a.png")
    manifest = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps({**manifest, "class_thresholds": {"circle": 1.0}}))
    blocks(0).save(photo)

    def found(*options):
        assert main(["infer", *options, photo, "--model", str(folder), "--json"]) == 0
        return {item["label"] for item in json.loads(capsys.readouterr().out)["predictions"]}

    assert found() == {"no", "红 <sq&uare>"}
    assert found("--threshold", "circle=0", "no=1") == {"circle", "红 <sq&uare>"}
    assert found("--threshold", "1", "--threshold", "no=0") == {"no"}
    samples = GroundingInferencer(folder)(photo, threshold={"no": 1}, return_datasamples=True)["predictions"]
    assert set(samples[0].pred_instances.label_names) == {"红 <sq&uare>"}
    for wrong, cause in (("cirle=0.5", "the classes are"), ("circle=5", "from 0 to 1"), ("high", "NAME=T")):
        assert (
            main(["label", photo, "--model", str(folder), "--out", str(tmp_path / "l.json"), "--threshold", wrong]) == 2
        )
        assert cause in capsys.readouterr().err
