import json
import mmap
import shutil
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from mmdet.registry import RUNNERS
from mmengine.config import Config
from PIL import Image

from mmground import GroundingInferencer
from mmground.formats import read_records
from mmground.toolkit.cli import main
from mmground.toolkit.inference.dataset_runs import predict_records


def lines_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")


@pytest.fixture
def data(scenes_file, tmp_path):
    """The scenes, with the captions of an image far apart."""
    path = shutil.copytree(scenes_file.parent, tmp_path / "my dätä") / scenes_file.name
    lines = lines_of(path)
    write_lines(path, [line for start in range(4) for line in lines[start::4]])
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "pred.jsonl"


@pytest.fixture
def predict(data, out, model_arguments):
    def run(*more, model="dq-detr"):
        return main(["predict", str(data), *model_arguments[model], "--out", str(out), "--batch-size", "4", *more])

    return run


@pytest.fixture
def batches(monkeypatch):
    """Records the batches that run; the one numbered `stop_at` is interrupted."""

    class Seen(list):
        stop_at = None

    seen, forward = Seen(), GroundingInferencer.forward

    def watched(self, queries):
        if len(seen) == seen.stop_at:
            seen.stop_at = None
            seen.clear()
            raise KeyboardInterrupt
        seen.append(queries)
        return forward(self, queries)

    monkeypatch.setattr(GroundingInferencer, "forward", watched)
    return seen


@pytest.mark.parametrize("model", ["dq-detr", "resc"])
def test_eval_gives_the_numbers_of_a_test_run_which_also_draws(
    model, model_files, predict, data, out, tmp_path, capsys
):
    assert predict(model=model) == 0
    lines = lines_of(data)
    for line, answer in list(zip(lines, lines_of(out), strict=True))[::3]:  # so that random weights score something
        line["phrases"][0]["boxes"] = [max(answer["predictions"], key=lambda item: item["phrase_scores"][0])["box"]]
    write_lines(data, lines)

    config, weights = model_files[model]
    cfg = Config.fromfile(config)
    pipeline = cfg.test_dataloader.dataset.pipeline
    cfg.test_dataloader.dataset = {"type": "GroundingDataset", "ann_file": str(data), "test_mode": True}
    cfg.test_dataloader.dataset.pipeline = pipeline
    cfg.test_evaluator = [{"type": "PhraseRecallMetric"}, *[{"type": "CMAPMetric"}] * (model == "dq-detr")]
    cfg.default_hooks.visualization.update(draw=True, test_out_dir="shown")  # what test.py's --show-dir sets
    cfg.work_dir, cfg.load_from = str(tmp_path / "run"), weights
    expected = RUNNERS.build(cfg).test()
    assert len(list((tmp_path / "run").glob("*/shown/*.jpg"))) == 24

    assert [line["id"] for line in lines_of(out)] == [line["id"] for line in lines_of(data)]
    assert all("phrase_scores" in item for line in lines_of(out) for item in line["predictions"])
    capsys.readouterr()
    assert main(["eval", str(data), str(out), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["uses_given_phrases"] == (model == "resc")
    numbers = {name: value for name, value in expected.items() if name in scores}
    assert len(numbers) >= 3 and any(numbers.values())
    assert {name: scores[name] for name in numbers} == pytest.approx(numbers)


def test_an_interrupted_run_goes_on_and_replaces_nothing_before_its_end(predict, out, batches):
    assert predict() == 0
    assert [len({query.photo.path for query in batch}) for batch in batches] == [1] * 6
    whole = lines_of(out)
    earlier = out.read_text()
    out.write_text("edited")
    batches.clear()
    batches.stop_at = 3
    assert predict("--overwrite") == 130
    assert out.read_text() == "edited"
    assert predict() == predict("--restart") == 2 and not batches
    out.write_text(earlier)
    partial = out.with_name("pred.jsonl.partial")
    partial.write_bytes(partial.read_bytes()[:-25])  # killed in the middle of a line

    assert predict() == 0
    assert sum(map(len, batches)) == 24 - 11
    assert list(out.parent.glob("[!.]*")) == [out]
    for line, expected in zip(lines_of(out), whole, strict=True):
        assert line["id"] == expected["id"]
        for item, other in zip(line["predictions"], expected["predictions"], strict=True):
            assert item["box"] == pytest.approx(other["box"], abs=1e-3)


@pytest.mark.parametrize("change", ["weights", "config", "text", "image", "shorter", "foreign"])
def test_another_runs_partial_file_is_refused_and_kept(change, predict, data, out, batches, model_files, capsys):
    batches.stop_at = 2
    assert predict() == 130
    partial, lines, more = out.with_name("pred.jsonl.partial"), lines_of(data), []
    if change == "weights":
        checkpoint = torch.load(model_files["dq-detr"][1], weights_only=True)
        next(iter(checkpoint["state_dict"].values())).add_(1e-3)
        torch.save(checkpoint, data.with_name("other.pth"))
        more = ["--weights", str(data.with_name("other.pth"))]
    elif change == "config":
        more = ["--cfg-options", "test_dataloader.dataset.pipeline.1.scale=(96,96)"]
    elif change == "text":
        write_lines(data, [{**lines[0], "text": lines[0]["text"] + " too"}, *lines[1:]])
    elif change == "image":
        Image.new("RGB", (64, 64)).save(data.parent / lines[0]["image"])
    elif change == "shorter":
        write_lines(data, lines[:1])
    else:
        partial.write_text("my notes")
    before = partial.read_bytes()
    capsys.readouterr()

    assert predict(*more) == 2
    (message,) = capsys.readouterr().err.splitlines()
    cause = {"weights": "another model", "config": "another model", "foreign": "something other"}
    remedy = "--overwrite" if change == "foreign" else "--restart"
    assert cause.get(change, "other data") in message and remedy in message
    assert partial.read_bytes() == before and not out.exists()
    assert predict(*more, remedy) == 0
    assert len(lines_of(out)) == len(lines_of(data))


def test_a_run_goes_on_once_a_bad_image_is_mended(predict, data, out, batches, capsys):
    line = lines_of(data)[4]
    image = data.parent / line["image"]
    content = image.read_bytes()
    image.write_text("not a picture")
    assert predict() == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert repr(line["id"]) in message and image.name in message and "not an image" in message
    image.write_bytes(content)
    batches.clear()
    assert predict() == 0
    assert (sum(map(len, batches)), len(lines_of(out))) == (8, 24)


def test_an_image_of_another_size_than_stated_is_refused(predict, data, capsys):
    write_lines(data, [{**lines_of(data)[0], "width": 128, "height": 64}])
    assert predict() == 2
    assert "is 64x64 after EXIF rotation, but its boxes are given for 128x64" in capsys.readouterr().err


def test_bad_outputs_are_refused(predict, data, out, capsys):
    before = data.read_bytes()
    assert predict("--out", str(data)) == 2
    assert predict("--out", str(data.parent)) == 2
    assert predict("--out", str(data.parent / lines_of(data)[0]["image"]), "--overwrite") == 2
    assert data.read_bytes() == before and "an input" in capsys.readouterr().err.splitlines()[-1]
    out.parent.mkdir()
    with FileLock(f"{out}.partial.lock"):
        assert predict() == 2
    assert "another `mmground` command is writing" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory from /proc")
def test_memory_is_flat_from_1000_to_10000_samples(make_inferencer, noise, tmp_path, monkeypatch):
    for seed in range(1000):
        Image.fromarray(noise(seed)).save(tmp_path / f"{seed}.bmp")
    lines = [{"image": f"{index // 10}.bmp", "text": f"the circle {index}"} for index in range(10_000)]
    write_lines(tmp_path / "data.jsonl", lines)
    inferencer = make_inferencer("resc", cache_bytes=2**20)  # full before the first reading
    megabytes, forward = [], inferencer.forward

    def measured(queries):
        megabytes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20)
        return forward(queries)

    monkeypatch.setattr(inferencer, "forward", measured)
    predict_records(inferencer, read_records(tmp_path / "data.jsonl"), tmp_path / "pred.jsonl", batch_size=20)
    print(f"{megabytes[50]:.1f} MB at 1,000 samples, {megabytes[-1]:.1f} MB at 10,000")
    assert len(megabytes) == 500
    assert megabytes[-1] - megabytes[50] < 10
