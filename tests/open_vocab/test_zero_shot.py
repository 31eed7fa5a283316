"""Each peer against transformers' own processing. OWL-ViT has its weights; the others are small and random."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from mmengine.registry import RUNNERS
from PIL import Image
from skimage import data

from mmground import GroundingInferencer
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import load_config
from support.benchmarks import Coco, drawn_coco

OWL = "google/owlvit-base-patch32"
PHOTO = Image.fromarray(data.coffee())
SIZES = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)


def small_peer(config, folder):
    torch.manual_seed(0)
    if config == "owlv2":
        settings = transformers.Owlv2Config(
            text_config=SIZES, vision_config=dict(SIZES, image_size=96, patch_size=16), projection_dim=32
        )
        images = transformers.Owlv2ImageProcessorPil(size=dict(height=96, width=96))
        processor = transformers.Owlv2Processor(images, transformers.AutoTokenizer.from_pretrained(OWL))
    else:
        swin = transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4])
        sizes = dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32)
        settings = transformers.AutoConfig.for_model(
            config.removesuffix("-tiny"),
            backbone_config=swin,
            text_config=SIZES,
            num_queries=20,
            max_text_len=16,
            **sizes,
        )
        images = transformers.GroundingDinoImageProcessorPil(size=dict(shortest_edge=128, longest_edge=256))
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        processor = transformers.GroundingDinoProcessor(images, tokenizer)
    model = transformers.AutoModelForZeroShotObjectDetection.from_config(settings)
    with torch.no_grad():  # or most scores would be 0 or 1
        for name, parameter in model.named_parameters():
            if name.endswith(("decoder.layer_norm.weight", "logit_scale.weight", "logit_shift.weight")):
                parameter *= 0.05
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"model.name": str(folder), "test_dataloader.dataset.pipeline.1.name": str(folder)}


@torch.no_grad()
def theirs(name, text):
    """Rows of box and score, clipped to the image as ours are."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(name).eval()
    outputs = model(**(inputs := processor(images=PHOTO, text=text, return_tensors="pt")))
    ids = {"input_ids": inputs["input_ids"]} if "dino" in model.config.model_type else {}
    (found,) = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=[(400, 600)], **ids)
    return np.column_stack([found["boxes"].numpy().clip(0, (600, 400, 600, 400)), found["scores"]])


def assert_among(result, wanted):
    rows = np.array([[*item["box"], item["score"]] for item in result["predictions"][0]["predictions"]])
    assert rows[0, 4] == pytest.approx(wanted[:, 4].max(), abs=1e-4) and len(rows) > 1
    assert (np.abs(rows[:, None] - wanted) / (600, 400, 600, 400, 1)).max(2).min(1).max() < 1e-4


def test_owlvit_gives_transformers_boxes_and_scores():
    inferencer, wanted = GroundingInferencer("owlvit-b32", device="cpu"), theirs(OWL, [["a cup"]])
    assert_among(inferencer(PHOTO, "a cup", threshold=0), wanted)
    assert_among(inferencer(PHOTO, classes={"cup": "a cup"}, threshold=0), wanted)
    given = inferencer(PHOTO, "a spoon beside a cup", ["a spoon", "a cup"], threshold=0)["predictions"][0]
    assert given["uses_given_phrases"] and given["phrases"][1]["scores"][0] == pytest.approx(
        wanted[:, 4].max(), abs=1e-4
    )


@pytest.mark.parametrize("config", ["owlv2", "grounding-dino-tiny", "mm-grounding-dino"])
def test_a_small_random_peer_gives_transformers_boxes_and_scores(config, tmp_path):
    inferencer = GroundingInferencer(config, device="cpu", cfg_options=small_peer(config, tmp_path))
    wanted = theirs(tmp_path, [["a red cup"]] if config == "owlv2" else "a red cup.")
    assert_among(inferencer(PHOTO, ["a red cup", "a spoon that lies beside it"], threshold=0), wanted)
    names = [f"thing {number}" for number in range(9)]  # more than one caption holds
    assert {
        item["label"] for item in inferencer(PHOTO, classes=names, threshold=0)["predictions"][0]["predictions"]
    } == set(names)


@pytest.mark.parametrize("config", ["owlv2", "mm-grounding-dino"])
def test_a_benchmarks_config_scores_a_peer_as_eval_does(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    load_config(config, small_peer(config, tmp_path / "peer")).dump("peer.py")
    row = Coco(tmp_path, drawn_coco(tmp_path / "drawn", 0, 3), tmp_path / "drawn")
    options = {"tested.model": "peer.py", "load_from": "none", "work_dir": "run", "test_dataloader.num_workers": 0}
    scores = RUNNERS.build(load_config("benchmarks/coco", options | {"test_evaluator.outfile": "run.jsonl"})).test()
    assert main(["predict", str(*row.parts[""]), "--model", "peer.py", "--out", "predict.jsonl"]) == 0
    best = [
        {own["id"]: own["predictions"][0]["box"] for own in map(json.loads, (tmp_path / name).read_text().splitlines())}
        for name in ("run.jsonl", "predict.jsonl")
    ]
    assert len(best[0]) == 3 and all(box == pytest.approx(best[1][key], abs=0.01) for key, box in best[0].items())
    capsys.readouterr()
    assert main(["eval", str(*row.parts[""]), "run.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bbox/AP"] == pytest.approx(scores["bbox/AP"])


def test_one_rank_and_two_give_the_same_metrics(repo, tmp_path):
    lines = []
    for number, (name, box) in enumerate(
        [("coffee", [170, 15, 412, 305]), ("astronaut", [278, 343, 505, 512]), ("coffee", [0, 0, 9, 9])]
    ):
        Image.fromarray(getattr(data, name)()).save(tmp_path / f"{name}.png")
        phrase = {"text": ("a cup", "a helmet", "a cat")[number], "boxes": [box]}
        lines.append(json.dumps({"image": f"{name}.png", "text": f"see {phrase['text']}", "phrases": [phrase]}))
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    cfg = load_config("owlvit-b32", {"test_dataloader.num_workers": 0})
    cfg.test_dataloader.dataset.update(ann_file="data.jsonl", data_root=None, split=None)
    cfg.dump(tmp_path / "config.py")
    commands = {
        "one": [sys.executable, "-m", "mim", "test", "mmdet", "config.py", "--checkpoint", "none", "--gpus", "0"],
        "two": [
            "env",
            f"PYTHON={sys.executable}",
            "PORT=29731",
            "bash",
            repo / "tools/dist_test.sh",
            "config.py",
            "none",
            "2",
        ],
    }
    scores = []
    for name, command in commands.items():
        subprocess.run([*command, "--work-dir", name], cwd=tmp_path, check=True, capture_output=True)
        written = json.loads(next((tmp_path / name).glob("*/*.json")).read_text())
        scores.append({key: value for key, value in written.items() if "time" not in key})
    assert scores[0] == scores[1] and scores[0]["any_box/R@1"] == pytest.approx(200 / 3)
