"""What a release offered still works, and what it wrote still opens. `record.py` made the records with its code."""

import json
import pkgutil
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import set_random_seed

import dq_detr  # noqa: F401
import resc  # noqa: F401

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
record = SimpleNamespace(**runpy.run_path(str(HERE / "record.py")))


def test_every_dotted_name_in_the_manual_exists(repo):
    pages = [repo / "README.md", *repo.glob("docs/*.md"), *repo.glob("projects/**/*.md")]
    names = {name for page in pages for name in re.findall(r"`((?:mmground|dq_detr|resc)(?:\.\w+)+)", page.read_text())}
    for name in sorted(names - {"mmground.pth", "resc.jsonl"}):
        assert pkgutil.resolve_name(name) is not None


class SeedEachEpoch(Hook):
    def before_train_epoch(self, runner):
        set_random_seed(runner.seed + runner.epoch)


def assert_same_answers(found, expected):
    assert [item["spans"] for item in found] == [item["spans"] for item in expected]
    for key, tolerance in (("box", 0.02), ("score", 2e-4)):
        np.testing.assert_allclose([item[key] for item in found], [item[key] for item in expected], atol=tolerance)


@pytest.mark.parametrize("run", record.RUNS)
def test_a_released_checkpoint_and_its_dumped_config_answer_and_resume(run, tmp_path, monkeypatch):
    from mmdet.registry import RUNNERS

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")
    config, expected = RELEASE / run / "config.py", json.loads((RELEASE / run / "answers.json").read_text())
    assert_same_answers(record.answers(config, RELEASE / run / "epoch_1.pth"), expected["epoch_1"])

    cfg = Config.fromfile(config)
    cfg.merge_from_dict(dict(resume=True, load_from=str(RELEASE / run / "epoch_1.pth"), experiment_name=run))
    if cfg.get("feature_cache"):
        for name in ("cache", "data"):  # its keys come from the images' bytes, which change with Pillow's version
            shutil.unpack_archive(RELEASE / run / f"{name}.tar.xz", tmp_path)
    entries = set(tmp_path.glob("cache/*/*.safetensors"))
    runner = RUNNERS.build(cfg)
    assert "text_queries" not in runner.cfg.model.bbox_head  # the runner upgrades what mim has read
    # For the same random draws: the release seeded once an epoch, and not each step.
    monkeypatch.setattr("mmground.engine.train_loop.seed_generators", lambda *_, **__: None)
    runner.register_hook(SeedEachEpoch())
    runner.train()
    assert set(tmp_path.glob("cache/*/*.safetensors")) == entries  # the released cache had every entry
    assert_same_answers(record.answers(config, tmp_path / run / "epoch_2.pth"), expected["epoch_2"])
