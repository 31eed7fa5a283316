"""The folders that `mmground pack` writes."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open

from mmground import GroundingError, GroundingInferencer
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import build_model, load_config


def readable(folder):
    """Every text that a folder holds."""
    texts = [path.read_text() for path in folder.rglob("*") if path.suffix in (".py", ".json", ".md", ".jsonl")]
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            texts.append(str(file.metadata()))
    return "".join(texts)


def test_a_packed_folder_holds_no_path_of_its_source(model_files, tmp_path):
    paths = ("load_from", "work_dir", "train_dataloader.dataset.root", "model.warm_start", "notes.file")
    options = [f"{name}=/home/author/x" for name in paths]
    assert main(["pack", *model_files["dq-detr"], "--out", str(tmp_path / "m"), "--cfg-options", *options]) == 0
    assert "author" not in readable(tmp_path / "m") and "DQDETR" in readable(tmp_path / "m")


@pytest.fixture
def with_local_encoder(tmp_path, monkeypatch):
    """A folder packed from a model whose frozen text encoder lay on the disk, and the answer that it gave there."""
    from transformers import PreTrainedTokenizerFast

    monkeypatch.chdir(tmp_path)
    cfg, source = load_config("resc_shapes"), tmp_path / "author/bert"
    encoder = build_model(cfg).language_model
    encoder.model.save_pretrained(source)
    PreTrainedTokenizerFast(tokenizer_object=encoder.tokenizer.backend).save_pretrained(source)
    noted = json.loads((source / "config.json").read_text()) | {"_name_or_path": str(source)}
    (source / "config.json").write_text(json.dumps(noted))
    cfg.model.language_model = dict(type="HFTextEncoder", name=str(source), frozen=True)
    model = build_model(cfg)
    (tmp_path / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in cfg.to_dict().items()))
    torch.save(model.state_dict(), "w.pth")
    assert main(["pack", "config.py", "w.pth", "--out", "first"]) == 0
    shutil.rmtree(tmp_path / "author")
    return (tmp_path / "first").rename(tmp_path / "moved"), GroundingInferencer.from_model(model, cfg)


def test_a_local_encoder_travels_in_the_folder_and_needs_trust(with_local_encoder, photo):
    folder, source = with_local_encoder
    assert "author" not in readable(folder)
    answers = [each(photo, "the red circle", threshold=0) for each in (GroundingInferencer(folder, trust=True), source)]
    assert answers[0] == answers[1]
    with pytest.raises(GroundingError, match=r"language_model\.name.*--trust"):
        GroundingInferencer(folder)
    assert "--trust" in (folder / "README.md").read_text()


def test_an_encoder_with_other_weights_is_refused(with_local_encoder):
    from safetensors.torch import load_file, save_file

    path = with_local_encoder[0] / "encoders/0/model.safetensors"
    state = {key: value.clone() for key, value in load_file(path).items()}
    next(value for key, value in state.items() if "word_embeddings" in key)[5, 0] += 1e-3
    save_file(state, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)
    with pytest.raises(GroundingError, match="`language_model` is not the encoder"):
        GroundingInferencer(with_local_encoder[0], trust=True)


def test_a_class_that_is_packed_again_keeps_its_prompt_and_thresholds(model_files, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    tuned = ["--cfg-options", "class_thresholds.RBC=0.3", "nms_thresholds.RBC=0.4", "nms_thresholds.WBC=0.2"]
    assert (
        main(["pack", *model_files["dq-detr"], "--out", str(first), "--classes", "RBC=red circle", "WBC", *tuned]) == 0
    )
    assert main(["pack", str(first), "--out", str(second), "--classes", "rbc"]) == 0
    cfg = load_config(second)
    assert (cfg.class_prompts, cfg.class_thresholds, cfg.nms_thresholds) == (
        {"rbc": "red circle"},
        {"rbc": 0.3},
        {"rbc": 0.4},
    )


def test_pack_replaces_only_its_own_unchanged_files(model_files, tmp_path, capsys):
    command = ["pack", *model_files["resc"], "--out", str(tmp_path)]
    (tmp_path / "config.py").write_text("mine = 1\n")
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "config.py").read_text() == "mine = 1\n" and not (tmp_path / "model.json").exists()
    (tmp_path / "curve.png").touch()  # of the model that was there
    assert main([*command, "--overwrite"]) == 0 and not (tmp_path / "curve.png").exists()
    assert main([*command, "--threshold", "0.25"]) == 0
    (tmp_path / "README.md").write_text("My card")
    assert main(command) == 2 and (tmp_path / "README.md").read_text() == "My card"
    assert GroundingInferencer(tmp_path).score_threshold == 0.25


@pytest.mark.parametrize("listed", ["{}", "[{}]"])
def test_a_path_that_the_model_needs_is_not_handed_over(listed, model_files, tmp_path, capsys):
    option = "weight_keys.unexpected=" + listed.format(model_files["resc"][0])
    assert main(["pack", *model_files["resc"], "--out", str(tmp_path / "m"), "--cfg-options", option]) == 2
    assert "must work on any machine" in capsys.readouterr().err and not (tmp_path / "m").exists()
