"""Against the outputs of the authors' model on seeded weights."""

import argparse
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModel

from mmground import GroundingInferencer
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import build_model, load_config, load_model

# isort: split
from mmdet.structures import DetDataSample


@pytest.fixture(scope="module")
def parity(real_data, tmp_path_factory):
    folder, out = real_data / "mdetr_parity", tmp_path_factory.mktemp("mdetr")
    recipe, facts = runpy.run_path(str(folder / "recipe.py")), json.loads((folder / "r101.json").read_text())
    state = {key: torch.from_numpy(recipe["weight"](key, shape, facts["seed"])) for key, shape in facts["keys"].items()}
    text = AutoModel.from_pretrained("FacebookAI/roberta-base").state_dict() | {
        "embeddings.position_ids": torch.ones(1)
    }
    state |= {f"transformer.text_encoder.{key}": value for key, value in text.items()}
    stale = {**state, "class_embed.bias": torch.randn(256)}
    torch.save({"model": stale, "model_ema": state, "args": argparse.Namespace(job_dir=Path("a"))}, out / "theirs.pth")
    assert main(["convert", "mdetr", str(out / "theirs.pth"), "--out", str(out)]) == 0
    (out / "theirs.pth").unlink()
    cases = [
        (
            torch.from_numpy(recipe["image"](case["height"], case["width"], case["image_seed"])),
            [DetDataSample(metainfo={"text": case["text"], "img_shape": (case["height"], case["width"])})],
        )
        for case in facts["cases"]
    ]
    model, cfg = load_model(out / "config.py", out / "weights.pth", "cpu")
    yield SimpleNamespace(model=model, cfg=cfg, out=out, cases=cases, wanted=np.load(folder / "r101.npz"))
    (out / "weights.pth").unlink()


@torch.no_grad()
def test_a_converted_checkpoint_gives_the_authors_output(parity):
    for number, (pixels, samples) in enumerate(parity.cases):
        boxes, logits = parity.model(pixels, samples, mode="tensor")
        np.testing.assert_allclose(boxes[0], parity.wanted[f"{number}_pred_boxes"], atol=1e-4)
        np.testing.assert_allclose(logits[0], parity.wanted[f"{number}_pred_logits"], atol=1e-4)


@torch.no_grad()
def test_scores_and_phrase_scores(parity):
    pixels, (sample,) = parity.cases[0]
    sample = sample.clone()
    sample.set_metainfo({"tokens_positive": [[(5, 10)]]})  # "zebra" is tokens 2 and 3
    found = parity.model.predict(pixels, [sample])[0].pred_instances
    wanted = torch.from_numpy(parity.wanted["0_pred_logits"]).softmax(-1)
    torch.testing.assert_close(found.scores, (1 - wanted[:, -1]).sort(descending=True)[0])
    torch.testing.assert_close(found.phrase_scores[:, 0].sort()[0], wanted[:, 2:4].amax(1).sort()[0])


def test_an_answer_does_not_depend_on_its_batch(parity):
    parity.cfg.test_dataloader.dataset.pipeline[1]["scale"] = (128, 96)
    inferencer, image = GroundingInferencer.from_model(parity.model, parity.cfg), np.eye(60, 80)
    alone, among = (
        inferencer(image, texts, threshold=0)["predictions"][0] for texts in ("a dog", ["a dog", "two dogs and a ball"])
    )
    assert among["predictions"][0]["box"] == pytest.approx(alone["predictions"][0]["box"], abs=1e-2)


@torch.no_grad()
def test_a_warm_started_dq_detr_has_its_encoder(parity):
    options = {"model.warm_start": str(parity.out / "weights.pth")}
    model = build_model(load_config("dq-detr_r101_mdetr-start_1xb4-3e_flickr30k", options))
    model.init_weights()
    for number, (pixels, samples) in enumerate(parity.cases):
        images, texts = model.encoder(model.encode_images(pixels, samples), model.encode_texts(samples)[0])
        tokens = torch.cat([images.maps[0][0].flatten(1).T, texts.features[0]])
        np.testing.assert_allclose(tokens, parity.wanted[f"{number}_encoder_output"], atol=1e-4)
    theirs = parity.model.decoder.layers[5].cross_attn.attn.in_proj_weight
    assert model.bbox_head.layers[5].cross_attention.v_proj.weight.equal(theirs[512:])


class Runs:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"model": {"a": torch.ones(1)}, "model_ema": None}, "not a checkpoint of MDETR's authors"),
        ({"model": {"transformer.resizer.fc.weight": torch.ones(1)}}, "1 misshapen"),
        ({"model": {"a": torch.ones(1)}, "args": Runs()}, "could run code"),
    ],
)
def test_other_files_are_refused(tmp_path, capsys, content, cause):
    torch.save(content, tmp_path / "theirs.pth")
    assert main(["convert", "mdetr", str(tmp_path / "theirs.pth"), "--out", str(tmp_path / "out")]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err and "ran" not in printed.out and not (tmp_path / "out").exists()
