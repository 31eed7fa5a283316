"""Each benchmark's config with a bundled model: the run's scores are the outside scorer's, and those of `eval`."""

import json
import os
import pickle
import socket
import subprocess
import sys

import pytest
from mmengine.config import Config
from mmengine.evaluator import DumpResults
from mmengine.registry import RUNNERS

from mmground import GroundingError
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import load_config
from mmground.toolkit.model_zoo.tested_model import with_tested_model
from mmground.utils.catalog import BUNDLED, config_names
from support.benchmarks import ROWS, drawn_coco


def results_of(row, path):
    """COCO's results, from the samples that a test has pickled."""
    results = []
    for sample in pickle.loads(path.read_bytes()):
        found = sample["pred_instances"]
        for number, (x1, y1, x2, y2) in enumerate(found["bboxes"].tolist()):
            own = {"set": sample.get("dataset_name"), "image_id": sample["img_id"], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            own |= {
                "score": found["scores"][number].item(),
                "category_id": row.ids.get(found["label_names"][number], 1),
            }
            results.append(own | ({"segmentation": found["masks"][number]} if "masks" in found else {}))
    return results


def assert_equal(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)
    monkeypatch.setattr(Config, "pretty_text", "")

    def run(name, weights, **options):
        row = ROWS[name](tmp_path, drawn_coco(tmp_path / "drawn", 0, 6), tmp_path / "drawn")
        own = {"load_from": str(weights), "work_dir": "run", "test_dataloader.num_workers": 0, "log_level": "ERROR"}
        runner = RUNNERS.build(load_config(f"benchmarks/{name}", own | options))
        runner.test_evaluator.metrics.append(DumpResults("all.pkl"))
        return row, runner.test()

    return run


def test_every_config_has_a_row():
    assert {name for name in config_names() if name.startswith("benchmarks/")} == {f"benchmarks/{n}.py" for n in ROWS}


@pytest.mark.parametrize("name", [name for name in ROWS if "masks" not in name])
def test_a_run_scores_as_outside_and_as_eval_does(name, run, model_folder, tmp_path, capsys):
    row, scores = run(name, model_folder)
    assert_equal(scores, expected := row.outside(results_of(row, tmp_path / "all.pkl")))
    prefix, arguments = next(iter(row.parts.items()))
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--model", str(model_folder), "--json"]) == 0
    again = {prefix + name: value for name, value in json.loads(capsys.readouterr().out).items()}
    assert_equal(again, {name: value for name, value in expected.items() if name.startswith(prefix)})


@pytest.mark.slow
@pytest.mark.parametrize("model", [*BUNDLED, "owlvit-b32"])
def test_each_model_takes_long_descriptions(model, run, tmp_path):
    row, scores = run("d3", *([model] if model in BUNDLED else ["none"]), **{"tested.model": model})
    assert_equal(scores, row.outside(results_of(row, tmp_path / "all.pkl")))


def test_a_copy_of_d40b246s_config_runs_as_mim_reads_it(run, model_folder, tmp_path):
    """Its `tested` had no `type`, and mmdet's script hands it to the runner without an upgrade."""
    row, scores = run("coco", model_folder, tested=dict(_delete_=True, model=None, trust=False))
    assert_equal(scores, row.outside(results_of(row, tmp_path / "all.pkl")))


def test_a_runs_config_imports_the_tested_model_too(model_folder):
    cfg = with_tested_model(load_config("benchmarks/coco", {"load_from": str(model_folder)}))
    assert cfg.custom_imports.imports == ["mmground.register", "dq_detr"]


def test_a_bare_checkpoint_needs_its_config(run, tmp_path):
    (tmp_path / "epoch_1.pth").touch()
    with pytest.raises(GroundingError, match="a benchmark needs a model"):
        run("coco", tmp_path / "epoch_1.pth")


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_two_ranks_score_real_photographs_as_outside(name, repo, real_data, tmp_path):
    coco = json.loads((real_data / "masks/instances.json").read_text())
    counts = {own["id"]: sum(each["image_id"] == own["id"] for each in coco["annotations"]) for own in coco["images"]}
    coco["images"] = [own for own in coco["images"] if counts[own["id"]] >= 8][:5]
    coco["annotations"] = [
        each for each in coco["annotations"] if each["image_id"] in {i["id"] for i in coco["images"]}
    ]
    row = ROWS[name](tmp_path, coco, real_data / "masks/images")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {**os.environ, "PORT": str(probe.getsockname()[1]), "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [
        repo / "tools/dist_test.sh",
        repo / f"configs/benchmarks/{name}.py",
        "dq-detr-open",
        "2",
        "--out",
        "all.pkl",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "GPU number: 2" in result.stdout, result.stdout[-2000:] + result.stderr[-5000:]
    (scores,) = (json.loads(path.read_text()) for path in tmp_path.glob(f"work_dirs/{name}/*/[0-9]*.json"))
    assert_equal(scores, expected := row.outside(results_of(row, tmp_path / "all.pkl")))
    assert any(0 < value < 100 for value in expected.values())
    print(name, max(abs(scores[key] - value) for key, value in expected.items()), expected, file=sys.stderr)
