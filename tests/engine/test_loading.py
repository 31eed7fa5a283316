import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mmground.errors import GroundingError
from mmground.models.weights import load_weights, read_checkpoint

ONE_EPOCH = {"train_cfg.max_epochs": 1}


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def pair(second=3):
    return nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, second)})


@pytest.mark.parametrize("form", ["safetensors", "bare", "nested", "wrapped"])
def test_each_form_of_weights_loads(tmp_path, form):
    state, model = pair().state_dict(), pair()
    path = tmp_path / ("é.safetensors" if form == "safetensors" else "é.pth")
    contents = {"bare": state, "nested": {"state_dict": state}, "wrapped": {f"module.{k}": v for k, v in state.items()}}
    (save_file if form == "safetensors" else torch.save)(contents.get(form, state), path)
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize(
    ("change", "message", "declared"),
    [
        (lambda s: s.pop("b.bias"), r"1 missing \(first: b.bias\)", dict(missing=["b."])),
        (lambda s: s.update(c=torch.ones(1)), r"1 unexpected \(first: c\)", dict(unexpected=["c"])),
        (
            lambda s: s.update(pair(4).b.state_dict(prefix="b.")),
            r"b.weight: \(4, 2\) in the file, \(3, 2\) in the model",
            dict(missing=["b."], unexpected=["b."]),
        ),
    ],
)
def test_weights_that_do_not_fit_change_nothing_unless_declared(tmp_path, change, message, declared):
    state, model = pair().state_dict(), pair()
    change(state)
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(GroundingError, match=message):
        load_weights(model, tmp_path / "w.pth")
    assert not torch.equal(model.a.weight, state["a.weight"])
    load_weights(model, tmp_path / "w.pth", **declared)
    assert torch.equal(model.a.weight, state["a.weight"])


@pytest.mark.parametrize("old_loader", [False, True])
def test_files_that_are_not_weights_get_one_line_and_run_nothing(tmp_path, monkeypatch, old_loader):
    if old_loader:
        monkeypatch.setattr("mmground.compat.old_loader.is_needed", lambda: True)
    torch.save({"state_dict": Touch(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "list.pth").read_bytes()[:100])
    (tmp_path / "empty.pth").touch()
    (tmp_path / "page.pth").write_text("<html>")
    (tmp_path / "page.safetensors").write_text("<html>")
    for path in [*tmp_path.iterdir(), tmp_path / "absent.pth"]:
        with pytest.raises(GroundingError, match=path.name) as caught:
            read_checkpoint(path)
        assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("old_loader", [False, True])
def test_a_resume_never_executes_the_stored_config(toy_runner, tmp_path, monkeypatch, old_loader):
    toy_runner(ONE_EPOCH).train()
    if old_loader:
        monkeypatch.setattr("mmground.compat.old_loader.is_needed", lambda: True)
    checkpoint = read_checkpoint(tmp_path / "run/epoch_1.pth")
    checkpoint["meta"]["config"] = checkpoint["meta"]["cfg"] = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    torch.save(checkpoint, tmp_path / "run/epoch_1.pth")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    runner = toy_runner({"train_cfg.max_epochs": 2, "resume": True}, folder="moved")
    runner.train()
    assert sorted(runner.rates) == [4, 5, 6, 7]
    assert not (tmp_path / "ran").exists()


def test_the_runner_refuses_what_does_not_fit(toy_runner, tmp_path):
    weights = str(tmp_path / "w.safetensors")
    save_file(toy_runner({"model.width": 3}).model.state_dict(), weights)
    with pytest.raises(GroundingError, match="3 of another shape"):
        toy_runner({"load_from": weights}).test()
    with pytest.raises(GroundingError, match="does not exist"):
        toy_runner({"load_from": "absent.pth"}).train()
    with pytest.raises(GroundingError, match="bare weights"):
        toy_runner({"model.width": 3, "load_from": weights, "resume": True}).train()
    parts = ["backbone.", "language_model."]
    metrics = toy_runner({"load_from": weights, "weight_keys": dict(missing=parts, unexpected=parts)}).test()
    assert metrics["toy/bias"] == read_checkpoint(weights)["state_dict"]["bbox_head.bias"].item()


def test_a_resume_with_no_checkpoint_starts_from_the_configs_weights(toy_runner, tmp_path):
    state = toy_runner().model.state_dict()
    state["stem.bias"].fill_(7)
    save_file(state, tmp_path / "start.safetensors")
    (tmp_path / "finetune.py").write_text(f"load_from = {str(tmp_path / 'start.safetensors')!r}")
    runner = toy_runner({**ONE_EPOCH, "resume": True})
    object.__setattr__(runner.cfg, "_filename", str(tmp_path / "finetune.py"))
    assert runner.train().stem.bias.tolist() == [7, 7]


def test_the_feature_cache_is_filled_by_the_loaded_weights(toy_runner, tmp_path, monkeypatch):
    state = toy_runner().model.state_dict()
    state["stem.bias"].fill_(7)
    save_file(state, tmp_path / "start.safetensors")
    seen = []

    def with_feature_cache(dataloader, model, cfg):
        seen.append(model.stem.bias.tolist())
        return {**dataloader, "batch_size": 8}

    monkeypatch.setattr("mmground.engine.feature_cache.with_feature_cache", with_feature_cache, raising=False)
    runner = toy_runner({**ONE_EPOCH, "load_from": str(tmp_path / "start.safetensors"), "feature_cache.root": "cache"})
    runner.train()
    runner.test()
    assert seen == [[7, 7], [7, 7]]
    assert [len(loader) for loader in (runner.train_dataloader, runner.val_dataloader)] == [1, 1]
    assert len(runner.test_dataloader) == 4
