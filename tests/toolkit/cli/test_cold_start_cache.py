"""`infer` with the default model, from the export that its first run leaves in the cache."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
from PIL import Image

from mmground.errors import GroundingWarning
from mmground.toolkit.cli import cold_start_cache

PROGRAM = """
import sys
from mmground.toolkit.cli import main
status = main(sys.argv[1:])
print("torch" in sys.modules)
sys.exit(status)
"""


@pytest.fixture
def folder(cache_folder):
    cold_start_cache._folder.cache_clear()
    yield cold_start_cache._folder()
    cold_start_cache._folder.cache_clear()
    shutil.rmtree(cache_folder.with_name("start"), ignore_errors=True)


def test_later_runs_need_no_torch_and_give_the_models_answers(folder, open_model, tmp_path):
    Image.fromarray(skimage.data.astronaut()).save(photo := tmp_path / "photo.png")

    def infer(*words):
        command = [sys.executable, "-c", PROGRAM, "infer", photo, *words, "--json", "--out-dir", tmp_path / "out"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        line, has_torch = done.stdout.splitlines()
        return json.loads(line), has_torch == "True", done.stderr

    def assert_same(found, expected):
        assert found["predictions"] and {**found, "predictions": 0} == {**expected, "predictions": 0}
        for one, other in zip(found["predictions"], expected["predictions"], strict=True):
            assert one["spans"] == other["spans"] and one["score"] == pytest.approx(other["score"], abs=1e-4)
            np.testing.assert_allclose(one["box"], other["box"], atol=0.05)

    text = "A smiling woman in an orange suit sits behind a black helmet."
    first, has_torch, said = infer(text)
    assert has_torch and "Preparing a quicker start" in said
    second, has_torch, said = infer(text)
    assert not has_torch and "Preparing" not in said
    assert_same(second, first)
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 1  # the picture keeps its name

    found, has_torch, _ = infer("--classes", "person", "headgear=helmet|hat")
    expected = open_model(str(photo), classes=["person", "headgear=helmet|hat"])["predictions"][0]
    assert not has_torch
    assert_same(found, json.loads(json.dumps(expected)))

    Image.fromarray(np.concatenate([skimage.data.astronaut(), np.dstack([skimage.data.camera()] * 3)], 1)).save(photo)
    found, has_torch, said = infer(text := "the person taking a picture")  # the export has no re-ranker
    assert has_torch and "Preparing" not in said
    assert_same(found, json.loads(json.dumps(open_model(str(photo), text)["predictions"][0])))

    with (folder / "weights.bin").open("r+b") as file:
        file.seek(300_000_000)
        file.write(bytes(4096))
    assert cold_start_cache.load() is None and not folder.exists()


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "preprocessing.json", "identity.txt", ".checksum"])
def test_a_damaged_export_is_noticed_and_written_anew(name, folder, repo, monkeypatch):
    def export(model, cfg, target):
        shutil.copytree(repo / "tests/released/ed21100/export-resc", target, dirs_exist_ok=True)

    monkeypatch.setattr("mmground.toolkit.deploy.export.bundle.export_model", export)
    inferencer = SimpleNamespace(model=SimpleNamespace(cpu=lambda: None), cfg=None, identity="0123")
    cold_start_cache.prepare(inferencer)
    content = (folder / name).read_bytes()
    place = next(place for place in range(len(content) // 2, len(content)) if content[place] in b"0123456789abcdef")
    (folder / name).write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    assert cold_start_cache.load() is None
    cold_start_cache.prepare(inferencer)
    assert cold_start_cache.load().identity == "0123" and (folder / name).read_bytes() == content


@pytest.mark.parametrize(
    "change", [{"model": "resc-tiny"}, {"weights": "a.pth"}, {"device": "cpu"}, {"fast": True}, {"size": 512}]
)
def test_another_model_or_a_changed_one_runs_as_usual(change, monkeypatch):
    monkeypatch.setattr(cold_start_cache, "sys", SimpleNamespace(modules={}))
    usual = dict(model="dq-detr-open", weights=None, device=None, fast=False, size=None, cfg_options=[])
    assert cold_start_cache.suits(argparse.Namespace(**usual))
    assert not cold_start_cache.suits(argparse.Namespace(**usual | change))


def test_a_failed_export_is_not_repeated_and_old_ones_go(folder, monkeypatch):
    def export(*_):
        raise errors.pop(0)

    errors = [KeyboardInterrupt(), OSError("No space left on device")]
    monkeypatch.setattr("mmground.toolkit.deploy.export.bundle.export_model", export)
    inferencer = SimpleNamespace(model=SimpleNamespace(cpu=lambda: None), cfg=None)
    for age, name in enumerate(["mine", "a" * 32, "b" * 32]):
        folder.with_name(name).mkdir(parents=True)
        (folder.with_name(name) / "model.onnx").write_bytes(bytes(700))
        os.utime(folder.with_name(name), (age, age))
    monkeypatch.setattr(cold_start_cache, "_CAPACITY", 1000)
    with pytest.raises(KeyboardInterrupt):
        cold_start_cache.prepare(inferencer)
    with pytest.warns(GroundingWarning, match="No space left"):
        cold_start_cache.prepare(inferencer)
    cold_start_cache.prepare(inferencer)
    assert cold_start_cache.load() is None
    assert {path.name for path in folder.parent.iterdir()} == {"mine", "b" * 32, folder.name}
