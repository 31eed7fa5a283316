"""What a release offered still works, and what it wrote still opens. `record.py` made the records with its code."""

import importlib
import inspect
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

import dq_detr  # noqa: F401
import resc  # noqa: F401

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
record = SimpleNamespace(**runpy.run_path(str(HERE / "record.py")))


def takes(function, names):
    """The released arguments keep their names, and none that has been added is required."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return not names
    own = {name: item for name, item in signature.parameters.items() if name != "self"}
    is_open = any(item.kind is item.VAR_KEYWORD for item in own.values())
    required = {name for name, item in own.items() if item.default is item.empty and "VAR" not in item.kind.name}
    return required <= set(names) and (is_open or set(names) <= set(own))


def test_every_function_and_class_is_at_its_path_with_its_arguments():
    broken = [
        f"{path}.{name}"
        for path, members in INTERFACE["modules"].items()
        for name, arguments in members.items()
        if not hasattr(module := importlib.import_module(path), name) or not takes(getattr(module, name), arguments)
    ]
    assert not broken, broken


def test_each_package_exports_its_names_and_their_methods():
    for path, names in INTERFACE["exported"].items():
        assert set(names) <= set(importlib.import_module(path).__all__), path
    for path, methods in INTERFACE["methods"].items():
        module, _, name = path.rpartition(".")
        kind = getattr(importlib.import_module(module), name)
        assert [method for method, arguments in methods.items() if not takes(getattr(kind, method), arguments)] == []


def test_an_old_path_is_the_very_module_that_holds_the_code():
    from mmground import catalog, scenes
    from mmground.fast import paths

    assert [module.__name__ for module in (catalog, scenes, paths)] == [
        "mmground.bundled.catalog",
        "mmground.pictures.scenes",
        "mmground.runtime.fast.backends",
    ]
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mmground.fast.nothing")


def test_registry_names_and_flags_remain():
    registered = record.registered()
    for registry, names in INTERFACE["registries"].items():
        assert set(names) <= set(registered[registry])
    for command, flags in INTERFACE["commands"].items():
        assert set(flags) <= set(record.flags(command)), command


def test_every_dotted_name_in_the_manual_exists(repo):
    pages = [repo / "README.md", *repo.glob("docs/*.md"), *repo.glob("projects/**/*.md")]
    names = {name for page in pages for name in re.findall(r"`((?:mmground|dq_detr|resc)(?:\.\w+)+)", page.read_text())}
    released = {"mmground.cache.with_feature_cache", "mmground.fast.build_stages", "mmground.scenes.generate"}
    for name in sorted(released | names - {"mmground.pth", "resc.jsonl"}):
        assert pkgutil.resolve_name(name) is not None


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
        shutil.unpack_archive(RELEASE / run / "cache.tar.xz", tmp_path)
    entries = set(tmp_path.glob("cache/*/*"))
    RUNNERS.build(cfg).train()
    assert set(tmp_path.glob("cache/*/*")) == entries  # the released cache had every entry
    assert_same_answers(record.answers(config, tmp_path / run / "epoch_2.pth"), expected["epoch_2"])
