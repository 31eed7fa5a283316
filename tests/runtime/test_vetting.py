"""A model folder or an export from a stranger. Each attempt only makes, or would only read, a file in `tmp_path`."""

import json
import os
import runpy
import shutil
import sys

import onnx
import pytest
from onnx.external_data_helper import set_external_data

from mmground import GroundingError, GroundingInferencer
from mmground.apis.exported import ExportedInferencer
from mmground.apis.loading import load_config
from mmground.cli import main

OWN_PARTS = """
import pathlib
from mmdet.registry import MODELS
from dq_detr.detector import DQDETR
pathlib.Path({mark!r}).touch()
MODELS.register_module("TheirDetector", force=True, module=type("TheirDetector", (DQDETR,), {{"__module__": __name__}}))
"""


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "mark"


@pytest.fixture
def folder(released_folder, mark, tmp_path, monkeypatch):
    """A packed model, beside an importable module `stranger` that makes the mark."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "stranger").mkdir()
    (tmp_path / "stranger/__init__.py").write_text(f"open({str(mark)!r}, 'w').close()")
    yield released_folder("packed-paper")
    for name in ("stranger", "their_parts"):
        sys.modules.pop(name, None)


def change(folder, changes):
    """Set dotted names in the folder's config."""
    settings = {key: value for key, value in runpy.run_path(str(folder / "config.py")).items() if key[:2] != "__"}
    for name, value in changes.items():
        *path, last = name.split(".")
        part = settings
        for key in path:
            part = part[key]
        part[last] = value
    (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))


def opening(mark):
    return {"type": "io.open", "file": str(mark), "mode": "w"}


def steps(*first):
    return {"test_dataloader": {"dataset": {"pipeline": [*first, {"type": "PackGroundingInputs"}]}}}


ATTEMPTS = {
    "the model": lambda mark: {"model": opening(mark)},
    "a part": lambda mark: {"model.neck": opening(mark)},
    "a part in a list": lambda mark: {"model.data_preprocessor.batch_augments": [opening(mark)]},
    "a step": lambda mark: steps(opening(mark)),
    "a step's step": lambda mark: steps({"type": "RandomResize", "scale": (9, 9), "resize_type": "stranger"}),
    "a module as a type": lambda mark: {"model.neck.type": "stranger"},
    "a type's scope": lambda mark: {"model.neck.type": "stranger.ContextNeck"},
    "_scope_": lambda mark: {"model.neck._scope_": "stranger"},
    "default_scope": lambda mark: {"default_scope": "stranger"},
    "custom_imports": lambda mark: {"custom_imports": {"imports": ["dq_detr", "stranger"]}},
    "one import": lambda mark: {"custom_imports": {"imports": "stranger", "allow_failed_imports": True}},
    "our command": lambda mark: {"custom_imports": {"imports": ["dq_detr", "mmground.__main__"]}},
    "_base_": lambda mark: {"_base_": "../stranger/__init__.py"},
    "a teacher's config": lambda mark: {
        "model": {"type": "KnowledgeDistillationSingleStageDetector", "teacher_config": "stranger/__init__.py"}
    },
    "an evaluated setting": lambda mark: {"model.neck": {"type": "CameraMotionCompensation", "warp_mode": "1"}},
    "remote code": lambda mark: {"model.backbone.config.trust_remote_code": 1},
    "remote code in pairs": lambda mark: {"model.backbone.config": [("model_type", "vit"), ("trust_remote_code", 1)]},
    "auto_map": lambda mark: {"model.backbone.config.auto_map": {"AutoModel": "Theirs"}},
    "a kernel": lambda mark: {"model.backbone.config._attn_implementation_internal": "theirs"},
    "a cache": lambda mark: {"model.backbone.config.cache_dir": "stranger"},
    "an encoder outside": lambda mark: {"model.backbone.name": str(mark.parent)},
    "an encoder nearby": lambda mark: {"model.backbone.name": "stranger"},
    "an encoder above": lambda mark: {"model.backbone.name": "{{fileDirname}}/encoders/../../stranger"},
    "a processor outside": lambda mark: steps({"type": "HFImageProcessor", "name": "./stranger"}),
    "a path in bytes": lambda mark: {"model.backbone.config.other": [b"stranger"]},
    "a variable": lambda mark: {"model.neck.note": "{{$HOME:x}}"},
}


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_a_folder_builds_only_known_parts_and_names_no_other_file(attempt, folder, mark):
    change(folder, ATTEMPTS[attempt](mark))
    with pytest.raises(GroundingError, match="--trust"):
        GroundingInferencer(folder)
    assert not mark.exists() and "stranger" not in sys.modules


def test_the_start_of_a_folders_training_is_not_read(folder, mark):
    start = {"type": "Pretrained", "checkpoint": str(mark)}
    change(folder, {"model.init_cfg": start, "model.neck.init_cfg": [start], "model.warm_start": str(mark)})
    assert str(mark) not in str(GroundingInferencer(folder).cfg.to_dict())


def test_every_command_refuses_and_takes_trust(folder, mark, photo, scenes_file, capsys):
    (folder / "their_parts.py").write_text(OWN_PARTS.format(mark=str(mark)))
    change(folder, {"custom_imports": {"imports": ["their_parts"]}})
    model, data = ["--model", str(folder)], str(scenes_file)
    commands = [
        ["infer", str(photo), "a circle", *model],
        ["infer", str(photo), "a circle", "--model", f"{folder}/config.py", "--weights", str(folder)],
        ["predict", data, "--out", "p.jsonl", *model],
        ["label", str(photo.parent), "--classes", "circle", "--out", "l.json", *model],
        ["export", "--out", "e", *model],
        ["finetune", data, "--out", "f", *model],
        ["pack", str(folder), "--out", "packed"],
        ["download", str(folder)],
        ["browse", data, "--out-dir", "b", "--config", str(folder)],
        ["baseline", data, "--extractor", "given", "--out", "b.jsonl", "--referrer", str(folder)],
    ]
    for command in commands:
        assert main(command) == 2 and "--trust" in capsys.readouterr().err, command
        with pytest.raises(SystemExit):
            main([command[0], "--help"])
        assert "--trust" in capsys.readouterr().out, command
    assert not mark.exists()
    assert main([*commands[0], "--trust"]) == 0 and mark.exists()


def test_a_folder_of_own_parts_needs_trust_also_where_they_are_imported(folder, mark, photo, capsys):
    (folder / "their_parts.py").write_text(OWN_PARTS.format(mark=str(mark)))
    options = {"model.type": "TheirDetector", "custom_imports": {"imports": ["their_parts"]}}
    change(folder, {**options, "allow_other_settings": True})
    assert main(["pack", str(folder), "--out", "again", "--trust", "--cfg-options", "allow_other_settings=True"]) == 0
    assert capsys.readouterr().out.endswith("--model again --trust\n")
    assert type(GroundingInferencer("again", trust=True).model).__name__ == "TheirDetector"
    change(folder, {"custom_imports": {"imports": ["dq_detr"]}})
    with pytest.raises(GroundingError, match=r"model\.type.*--trust"):
        GroundingInferencer(folder)


@pytest.mark.parametrize("script", ["train", "test"])
@pytest.mark.parametrize("name", ["", "config.py"])
def test_the_scripts_do_not_run_a_folders_config(script, name, folder, mark, repo, monkeypatch):
    with (folder / "config.py").open("a") as file:
        file.write(f"x = open({str(mark)!r}, 'w')\n")
    monkeypatch.setattr(sys, "argv", [script, str(folder / name), *[str(folder)] * (script == "test")])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(GroundingError, match="plain values"):
        runpy.run_path(str(repo / f"tools/{script}.py"), run_name="__main__")
    assert not mark.exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"custom_hooks": [{"type": "stranger"}]},
        {"optim_wrapper.constructor": "stranger"},
        {"load_from": "/elsewhere/weights.pth"},
        {"default_hooks.checkpoint.out_dir": "elsewhere"},
        {"experiment_name": "../elsewhere"},
        {"test_evaluator": [{"type": "CMAPMetric", "outfile": "{{fileDirname}}/model.json"}]},
        {"test_dataloader.dataset": {"type": "BaseDetDataset", "ann_file": "{{fileDirname}}/data.pkl"}},
        {"test_dataloader.dataset": {"type": "GroundingDataset", "ann_file": ["elsewhere"]}},
    ],
)
def test_a_folders_training_settings_are_held_to_the_same(changes, folder):
    change(folder, {"visualizer.vis_backends": [{"type": "WandbVisBackend"}], "work_dir": "/elsewhere", "resume": True})
    cfg = load_config(folder, for_training=True)
    assert not {"work_dir", "resume"} & set(cfg) and cfg.visualizer.vis_backends == [{"type": "LocalVisBackend"}]
    change(folder, changes)
    with pytest.raises(GroundingError, match="--trust"):
        load_config(folder, for_training=True)
    assert load_config(folder, trust=True, for_training=True).work_dir == "/elsewhere"


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *(("packed-paper", name) for name in ("config.py", "model.json", "weights.safetensors")),
        *(("export-resc", name) for name in ("model.onnx", "tokenizer.json", "preprocessing.json")),
    ],
)
def test_a_link_out_of_the_folder_needs_trust(model, name, released_folder, tmp_path):
    folder, opened = released_folder(model), ExportedInferencer if "export" in model else GroundingInferencer
    (folder / name).symlink_to(shutil.move(folder / name, tmp_path / "outside"))
    with pytest.raises(GroundingError, match="outside the folder"):
        opened(folder)
    assert opened(folder, trust=True).score_threshold >= 0


@pytest.mark.parametrize("place", ["initialiser", "attribute"])
@pytest.mark.parametrize("location", ["../outside.bin", "absolute", "link.bin"])
def test_an_export_reads_no_tensor_from_outside(location, place, released_folder, tmp_path):
    folder = released_folder("export-resc")
    model = onnx.load(folder / "model.onnx")
    tensor = next(each for each in model.graph.initializer if each.raw_data)
    if place == "attribute":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["unused"], value=tensor))
        tensor = model.graph.node[-1].attribute[0].t
    (tmp_path / "outside.bin").write_bytes(tensor.raw_data)
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    set_external_data(tensor, str(tmp_path / "outside.bin") if location == "absolute" else location)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(GroundingError, match="--trust"):
        ExportedInferencer(folder)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("packed-paper/model.json", {"threshold": "high"}, "threshold"),
        ("packed-paper/model.json", {"classes": ["cup"]}, "classes"),
        ("packed-paper/model.json", {"encoders": {"backbone": 1}}, "encoders.backbone"),
        ("packed-paper/model.json", {"format_version": 2}, "format 2"),
        ("export-resc/preprocessing.json", {"mean": "grey"}, "mean"),
        ("export-resc/preprocessing.json", {"channel_order": "RGB"}, "channel_order"),
        ("export-resc/preprocessing.json", {"resize": {"mode": "crop"}}, "resize.mode"),
    ],
)
def test_a_wrong_setting_is_named(file, changes, cause, released_folder):
    model, name = os.path.split(file)
    path = released_folder(model) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")
    with pytest.raises(GroundingError, match=f"{name}.*{cause}"):
        (ExportedInferencer if "export" in model else GroundingInferencer)(path.parent)


@pytest.mark.parametrize(
    "changes",
    [
        *({"model": value} for value in (None, [], {})),
        *(steps(step) for step in (3, {}, {"type": "Letterbox", "other": 1})),
        {"weight_keys": 3},
        {"weight_keys": {"missing": 3}},
        {"custom_imports": ["dq_detr"]},
        {"test_dataloader": {"dataset": {"datasets": []}}},
        {"model.bbox_head.num_queries": -1},
        {"model.backbone.config.model_type": "none"},
    ],
)
def test_a_damaged_config_gets_a_message(changes, folder):
    change(folder, changes)
    with pytest.raises(GroundingError, match="packed-paper"):
        GroundingInferencer(folder)


def test_the_model_of_every_shipped_config_may_stand_in_a_folder(tmp_path):
    from mmground.bundled.catalog import config_names
    from mmground.runtime.configs import model_settings
    from mmground.runtime.vetting import vet_settings

    kinds = ("mixed", "multi-scale", "detr-start", "_coco", "tiny", "open", "resc_base_refcoco.", "ablations/one-stage")
    names = [name for name in config_names() if any(kind in name for kind in (*kinds, "mdetr_r101_f", "owlv2"))]
    assert len(names) > 10
    for name in names:
        vet_settings(model_settings(load_config(name).to_dict()), tmp_path)
