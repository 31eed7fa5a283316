"""mmdet's own scripts and mim, run in this process on the demo configs."""

import ast
import json
import runpy
import sys
from pathlib import Path

import mmdet
import pytest
import torch
from click.testing import CliRunner
from mmengine.analysis import FlopAnalyzer, complexity_analysis
from mmengine.config import Config

from mmground import GroundingError, config_path
from mmground.pictures.scenes import generate

TOOLS = Path(mmdet.__file__).parent / ".mim" / "tools"


@pytest.fixture(scope="module")
def files(build, tmp_path_factory):
    """A config with the four captions of one scene, and its random weights."""
    folder = tmp_path_factory.mktemp("tools")
    model, cfg = build("dq-detr")
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        data = {"type": "GroundingDataset", "ann_file": str(generate(folder / "scenes", 1, 0))}
        loader.dataset = {**data, "pipeline": loader.dataset.pipeline}
    cfg.merge_from_dict({"env_cfg.owns_process": False, "log_level": "ERROR", "train_cfg.max_epochs": 1})
    cfg.dump(str(folder / "small.py"))
    torch.save({"state_dict": model.state_dict()}, folder / "weights.pth")
    return folder / "small.py", folder / "weights.pth"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run one of mmdet's scripts, and give what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)
    monkeypatch.setattr(Config, "pretty_text", "")

    def run(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(next(TOOLS.rglob(name))), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_train_writes_a_checkpoint(run, files):
    run("train.py", files[0], "--work-dir", "run")
    assert Path("run/epoch_1.pth").is_file()


def test_eval_metric_gives_the_scores_of_the_test(run, files):
    run("test.py", *files, "--out", "all.pkl", "--work-dir", "run")
    tested = json.loads(next(Path("run").glob("*/*.json")).read_text())
    again = ast.literal_eval(run("eval_metric.py", files[0], "all.pkl").splitlines()[-1])
    assert again["any_box/R@all"] > 0 or again["phrase_AP50"] > 0
    assert again == pytest.approx({name: tested[name] for name in again})


def test_analyze_results_draws_the_best_and_the_worst_sample(run, files):
    run("test.py", *files, "--out", "all.pkl")
    options = ["train_dataloader.dataset.pipeline.0.type=LoadImageFromFile"]
    options += ["test_dataloader.dataset.metainfo.classes=a,b,c,d,e,f,g,h"]
    run("analyze_results.py", files[0], "all.pkl", "shown", "--topk", 1, "--cfg-options", *options)
    assert [len(list(Path("shown", side).iterdir())) for side in ("good", "bad")] == [1, 1]


def test_tta_is_refused_with_its_cause(run, files):
    with pytest.warns(UserWarning, match="tta_"), pytest.raises(GroundingError, match="test-time augmentation"):
        run("test.py", *files, "--tta")


def test_browse_dataset_keeps_every_caption(run, files):
    run("browse_dataset.py", files[0], "--not-show", "--output-dir", "shown")
    assert len({path.read_bytes() for path in Path("shown").iterdir()}) == 4


def test_get_flops_counts_attention(run, files, monkeypatch):
    class Attention(torch.nn.Module):
        forward = staticmethod(torch.nn.functional.scaled_dot_product_attention)

    class Products(torch.nn.Module):
        def forward(self, query, key, value):
            return (query @ key.mT).softmax(-1) @ value

    inputs = torch.ones(2, 3, 5, 8), torch.ones(2, 3, 7, 8), torch.ones(2, 3, 7, 4)
    assert FlopAnalyzer(Attention(), inputs).total() == FlopAnalyzer(Products(), inputs).total() == 2520

    def millions():
        return float(run("get_flops.py", files[0], "--num-images", 1).partition("Flops: ")[2].partition("M")[0])

    counted = millions()
    monkeypatch.delitem(complexity_analysis._DEFAULT_SUPPORTED_FLOP_OPS, "aten::scaled_dot_product_attention")
    assert counted > millions()


def test_the_inferencer_returns_and_saves_the_phrases(files, tmp_path):
    from mmdet.apis import DetInferencer, inference_detector

    image, text = str(next(files[0].parent.rglob("*.png"))), "the red circle and two squares"
    inferencer = DetInferencer(*map(str, files), "cpu", palette="random", show_progress=False)
    [found] = inferencer(image, texts=text, out_dir=str(tmp_path), no_save_pred=False)["predictions"]
    assert found["label_names"] == [" ".join(text[a:b] for a, b in spans) for spans in found["spans"]]
    assert any(found["label_names"]) and len(found["spans"]) == len(found["bboxes"])
    assert json.loads((tmp_path / "preds" / f"{Path(image).stem}.json").read_text()) == found
    assert inference_detector(inferencer.model, image, text_prompt=text).pred_instances.spans == found["spans"]


def test_mim_download_writes_the_config_and_says_where_the_weights_are(tmp_path):
    from mim.cli import cli as mim

    def download(name):
        return CliRunner().invoke(mim, ["download", "mmground", "--config", name, "--dest", str(tmp_path)])

    assert "give resc-tiny as the checkpoint" in download("resc_tiny_flickr30k").output
    assert "no released weights" in download("resc_base_refcoco").output
    written = Config.fromfile(tmp_path / "resc_base_refcoco.py")
    assert written.model == Config.fromfile(config_path("resc_base_refcoco")).model
    assert download("resc_tny").exit_code == 2


def test_a_read_base_config_inherits_ours_with_its_bases(run):
    Path("base.py").write_text(f"_base_ = {str(config_path('dq-detr_shapes'))!r}")
    lines = ["from mmengine.config import read_base", "from torch.optim import SGD", "with read_base():"]
    lines += ["    from .base import *", "optim_wrapper.optimizer.update(type=SGD)", "env_cfg.owns_process = False"]
    lines += ["train_dataloader.dataset.num_images = val_dataloader.dataset.num_images = 1"]
    Path("mine.py").write_text("\n".join(lines))
    cfg = Config.fromfile("mine.py")
    assert cfg.model == Config.fromfile(config_path("dq-detr_shapes")).model
    assert cfg.optim_wrapper.optimizer.type is torch.optim.SGD
    run("train.py", "mine.py", "--work-dir", "run")
    assert Path("run/epoch_1.pth").is_file()
