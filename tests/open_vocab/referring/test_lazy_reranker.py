"""dq-detr-open's re-ranker, on an astronaut beside a photographer. The boxes here are model-labelled."""

import io
import json
from unittest import mock

import numpy as np
import pytest
from fastapi.testclient import TestClient
from mmdet.registry import RUNNERS
from PIL import Image
from skimage import data

from mmground import GroundingInferencer
from mmground.toolkit.cli import main
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.model_zoo.loading import load_config
from mmground.toolkit.serve.service import build_service
from open_vocab.referring.reranker import LazySecondLook

HALVES = [
    np.array(Image.fromarray(each).convert("RGB").resize((360, 360))) for each in (data.astronaut(), data.camera())
]
PAIR = np.pad(np.concatenate(HALVES, 1), ((0, 180), (0, 0), (0, 0)), constant_values=255)
SIDES = {"the person who flies to space": 0, "the person taking a picture": 1}


def subjects(model, image, text):
    return model(image, text, [text])["predictions"][0]["predictions"]


def sides(items):
    return [int(item["box"][0] > 300) for item in items]


@pytest.mark.parametrize(("text", "side"), SIDES.items())
def test_it_settles_what_the_rounds_cannot_see(open_model, text, side):
    assert sides(subjects(open_model, PAIR, text)) == [side]
    assert not [key for key in open_model.stages.model.state_dict() if "second_look" in key]


def test_the_service_has_it_too(open_model):
    Image.fromarray(PAIR).save(upload := io.BytesIO(), "PNG")
    with TestClient(build_service(open_model, "dq-detr-open", 2**22, PostProcessing())) as client:
        response = client.post("/predict", files={"image": upload.getvalue()}, data={"texts": list(SIDES)})
    found = [[item for item in each["predictions"] if item["subject"]] for each in response.json()["predictions"]]
    assert list(map(sides, found)) == [[side] for side in SIDES.values()]


def test_nothing_else_loads_it(open_model):
    with mock.patch.object(LazySecondLook, "load", side_effect=AssertionError):
        fresh = GroundingInferencer.from_model(open_model.model, open_model.cfg)
        assert fresh(PAIR, classes=["person"])["predictions"][0]["predictions"]
        for text in ("A man takes a picture of a woman.", "every person", "the person on the left", "person"):
            assert fresh(PAIR, text)["predictions"][0]["predictions"]
        with pytest.raises(AssertionError):
            fresh(PAIR, next(iter(SIDES)))


@pytest.mark.parametrize(
    ("options", "is_listed"), [([], True), (["--cfg-options", "model.test_cfg.look_again=False"], False)]
)
def test_download_fetches_it(capsys, options, is_listed):
    assert main(["download", "dq-detr-open", *options]) == 0
    assert ("siglip" in capsys.readouterr().out) == is_listed


def test_validation_from_the_feature_cache_has_it_too(open_model, tmp_path):
    Image.fromarray(PAIR).save(tmp_path / "pair.png")
    items = {text: subjects(open_model, PAIR, text)[0] for text in SIDES}
    lines = [
        {"image": "pair.png", "text": text, "phrases": [{"text": text, "boxes": [item["box"]]}]}
        for text, item in items.items()
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cfg = load_config("dq-detr-open", {"load_from": "dq-detr-open", "work_dir": str(tmp_path), "log_level": "ERROR"})
    dataset = dict(cfg.test_dataloader.dataset, type="GroundingDataset", ann_file=str(tmp_path / "data.jsonl"))
    dataset["pipeline"].insert(-1, dict(type="LoadAnnotations"))
    cfg.merge_from_dict(
        dict(
            test_dataloader=None,
            val_dataloader=dict(
                batch_size=2, sampler=dict(type="DefaultSampler"), dataset=dict(dataset, test_mode=True)
            ),
            val_evaluator=dict(type="RefAccuracyMetric"),
            val_cfg=dict(type="ValLoop"),
            feature_cache=dict(root=str(tmp_path / "cache")),
        )
    )
    assert RUNNERS.build(cfg).val()["Acc@0.5"] == 100 and list((tmp_path / "cache").glob("image-*"))
