"""`mmground eval` scores masks as pycocotools does."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from mmground.formats import read_records
from mmground.toolkit.cli import main
from support.benchmarks import coco_eval, drawn_coco, dump


def shifted_results(path, seed):
    """Each true mask, crowds included, moved a little, at times twice or under another class."""
    rng, coco, results = np.random.default_rng(seed), COCO(path), []
    for own in coco.dataset["annotations"]:
        for _ in range(rng.integers(3)):
            moved = np.roll(coco.annToMask(own), rng.integers(-3, 4, 2), (0, 1))
            mask = coco_mask.encode(np.asfortranarray(moved))
            category = own["category_id"] if rng.random() < 0.8 else int(rng.choice(list(coco.cats)))
            found = {"image_id": own["image_id"], "category_id": category, "score": round(rng.random(), 2)}
            results.append({**found, "segmentation": {**mask, "counts": mask["counts"].decode()}})
    return results


def as_lines(results, data, path):
    """Our format, in which a prediction that has no mask plays no part in mask AP."""
    records, lines = read_records(data), []
    for record in records:
        spans = dict(zip(map(int, records.source.category_ids), record["tokens_positive"], strict=True))
        own = [each for each in results if each["image_id"] == record["img_id"]]
        found = [{"score": e["score"], "spans": spans[e["category_id"]], "mask": e["segmentation"]} for e in own]
        found.append({"score": 1, "spans": record["tokens_positive"][0]})
        lines.append({"id": record["img_id"], "predictions": [{"box": [0, 0, 9, 9], **each} for each in found]})
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def assert_scores_as_pycocotools(data, folder, seed, capsys):
    results, truth = shifted_results(data, seed), json.loads(data.read_text())
    expected = coco_eval(truth, results, "segm")
    boxed = [{**each, "bbox": coco_mask.toBbox(each["segmentation"]).tolist()} for each in results]
    labels = dump(folder / "labels.json", {**truth, "annotations": boxed})
    for path in (dump(folder / "results.json", results), as_lines(results, data, folder / "lines.jsonl"), labels):
        capsys.readouterr()
        assert main(["eval", str(data), str(path), "--json"]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)
        assert 5 < scores["segm/AP"] < 95


@pytest.fixture
def data(tmp_path):
    return dump(tmp_path / "truth.json", drawn_coco(tmp_path / "images", 0))


@pytest.mark.parametrize("seed", range(2))
def test_mask_ap_is_pycocotools(data, tmp_path, seed, capsys):
    assert_scores_as_pycocotools(data, tmp_path, seed, capsys)
    assert main(["eval", str(data), str(tmp_path / "results.json"), "--intervals", "--resamples", "9"]) == 0
    assert "mask AP" in capsys.readouterr().out


def test_also_on_cocos_own_polygons_and_crowds(real_data, tmp_path, capsys):
    assert_scores_as_pycocotools(real_data / "masks/instances.json", tmp_path, 0, capsys)


def test_data_without_masks_says_so(data, tmp_path, capsys):
    path, truth = dump(tmp_path / "results.json", shifted_results(data, 0)), json.loads(data.read_text())
    truth["annotations"][3]["segmentation"] = []
    assert main(["eval", str(dump(data, truth)), str(path)]) == 0
    printed = capsys.readouterr()
    assert "masks are not scored" in printed.err and "segm" not in printed.out


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"size": [4, 4], "counts": [6, 10]}, "height and width are [4, 4], where the data's are [64, 96]"),
        ({"size": [64, 96], "counts": [6, 10]}, "counts of a mask are damaged"),
        ({"size": [64, 96], "counts": "12"}, "counts of a mask are damaged"),
        ([[0, 0, 1e8, 0, 5, 5]], "far outside its image"),
        ([{"size": [64, 96], "counts": [6144]}, {"size": [1, 1], "counts": [1]}], "differ in size"),
        ([1, 2, 3], "a polygon of"),
    ],
)
def test_a_bad_mask_gets_one_message(data, tmp_path, mask, message, capsys):
    path = dump(tmp_path / "results.json", [{**shifted_results(data, 0)[0], "segmentation": mask}])
    assert main(["eval", str(data), str(path)]) == 2
    assert message in capsys.readouterr().err


def test_a_model_gets_masks_where_they_are_asked_for(data, tmp_path, model_folder, capsys, monkeypatch):
    def filled(self, rgb, boxes, window=None):
        """In place of SAM 2, each box is its own mask."""
        masks = coco_mask.frPyObjects(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), *rgb.shape[:2])
        return [{**mask, "counts": mask["counts"].decode()} for mask in masks]

    monkeypatch.setattr("mmground.toolkit.inference.postprocessing.masks.Masker.__init__", lambda *_, **__: None)
    monkeypatch.setattr("mmground.toolkit.inference.postprocessing.masks.Masker.__call__", filled)
    model, path = ["--model", str(model_folder), "--masks"], str(tmp_path / "masked.jsonl")
    assert main(["predict", str(data), *model, "--out", path]) == 0
    scores = []
    for source in ([path], model):
        capsys.readouterr()
        assert main(["eval", str(data), *source, "--json"]) == 0
        scores.append({key: value for key, value in json.loads(capsys.readouterr().out).items() if "segm/" in key})
    assert scores[0] == scores[1] and "segm/AP50" in scores[0]
    assert main(["eval", str(data), path, "--masks"]) == 2
    assert "are for --model" in capsys.readouterr().err
