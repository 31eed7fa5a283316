"""Every caller runs a detector by its three stages, and leaves its host alone."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch import nn

from dq_detr import DQDETR
from mmground import GroundingError, GroundingInferencer, config_path

# isort: split
from mmdet.registry import DATASETS, MODELS
from mmengine.registry import init_default_scope

from mmground.decoding import split_prompts
from mmground.engine.feature_cache import with_feature_cache
from mmground.models import GroundingDetector, TextTokenizer
from mmground.models.tokenization import vocabulary_backend
from mmground.pictures import scenes
from mmground.runtime.fast import build_stages
from mmground.toolkit.deploy.export.bundle import export_model
from mmground.toolkit.deploy.sessions import Session
from mmground.toolkit.model_zoo.loading import build_model, load_config, load_model


@MODELS.register_module()
class OwnStages(DQDETR):
    """Changes what goes into and what comes out of each encoder."""

    def extract_feat(self, batch_inputs):
        return tuple(level.flip(1) for level in super().extract_feat(0.5 - batch_inputs))

    def encode_tokens(self, tokens):
        return super().encode_tokens(tokens).flip(2)

    def ground(self, images, texts):
        boxes, probabilities = super().ground(images, texts)
        return 0.9 * boxes, probabilities

    def loss(self, batch_inputs, samples):
        self.seen = tuple(output.detach() for output in self._forward(batch_inputs, samples))
        return super().loss(batch_inputs, samples)


@MODELS.register_module()
class OwnNecks(DQDETR):
    def apply_neck(self, maps):
        return tuple(level.flip(1) for level in super().apply_neck(maps))

    def apply_text_neck(self, tokens, features):
        return features.flip(2)


@MODELS.register_module()
class InOnePiece(GroundingDetector):
    """No backbone, text encoder or head of its own, one image size, and weights that come with it."""

    comes_trained = True
    tokenizer = TextTokenizer(vocabulary_backend(["red"]), 0, 32)

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        torch.manual_seed(0)
        self.words, self.cells = nn.Embedding(200, 5), nn.Linear(64 * 64, 5)

    def probe_size(self, height, width):
        return 64, 64

    def extract_feat(self, batch_inputs):
        return (self.cells(batch_inputs.flatten(2))[..., None],)

    def encode_tokens(self, tokens):
        return tokens.is_word[..., None].float()

    def ground(self, images, texts):
        words = (self.words(texts.ids) * texts.features).sum(1)
        return ((images.per_text(images.maps[0][..., 0]) + words[:, None]).sigmoid(),)

    def decode(self, outputs, texts, sample):
        rows = outputs[0][0]
        return InstanceData(bboxes=32 * torch.cat([rows[:, :2], 1 + rows[:, 2:4]], 1), scores=rows[:, 4])

    def loss(self, batch_inputs, samples):
        return {"loss": self._forward(batch_inputs, samples)[0].sum()}


@pytest.fixture
def setting(tmp_path, monkeypatch):
    init_default_scope("mmdet")
    monkeypatch.setenv("MMGROUND_CACHE", str(tmp_path / "graphs"))
    frozen = {"model.backbone.frozen": True, "model.language_model.frozen": True}
    cfg = load_config(config_path("dq-detr_shapes"), {**frozen, "feature_cache.root": str(tmp_path / "cache")})
    data = scenes.generate(tmp_path / "scenes", 1, 0)
    return cfg, {"dataset": dict(type="GroundingDataset", ann_file=str(data), pipeline=cfg.train_pipeline)}


def model_of(cfg, kind):
    cfg.model.type = kind
    torch.manual_seed(0)
    model = build_model(cfg)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def exported(model, cfg, folder, pixels, text):
    export_model(model, cfg, folder)
    tokens = model.tokenizer([text])
    inputs = dict(input_ids=tokens.ids, is_token=tokens.is_token, is_word=tokens.is_word)
    return Session(folder / "model.onnx")({"pixels": pixels, "image_index": torch.tensor([0]), **inputs})


def test_a_detector_that_overrides_all_stages_is_one_network_everywhere(setting, tmp_path):
    cfg, loader = setting
    model, stock = model_of(cfg.copy(), "OwnStages"), model_of(cfg.copy(), "DQDETR")
    raw = DATASETS.build(loader["dataset"])
    batch = model.data_preprocessor(pseudo_collate([raw[0]]))
    pixels, sample = batch["inputs"], batch["data_samples"][0]
    with torch.no_grad():  # by hand, from the parts
        tokens = model.tokenizer([sample.text])
        maps = tuple(level.flip(1) for level in model.neck(model.backbone(0.5 - pixels)))
        texts = tokens.encoded(model.language_model(tokens.ids, tokens.is_token).flip(2))
        boxes, probabilities = stock.ground(type(stock.encode_images(pixels, [sample]))(maps), texts)
        scores = (1 - probabilities[0, :, -1]).sort(descending=True)[0]
        assert not torch.allclose(stock.predict(pixels, [sample])[0].pred_instances.scores, scores, atol=1e-2)

    with_feature_cache(loader, stock, cfg)  # the same encoders' entries, which must not be taken
    for dataset, tolerance in ((raw, 1e-5), (with_feature_cache(loader, model, cfg)["dataset"], 5e-3)):
        model.train()(**model.data_preprocessor(pseudo_collate([dataset[0]]), True), mode="loss")
        torch.testing.assert_close(model.seen, (0.9 * boxes, probabilities), atol=tolerance, rtol=0)
    for fast in (False, True):
        inferencer = GroundingInferencer.from_model(model, cfg, fast=fast)
        found = inferencer(sample.img_path, sample.text, threshold=0)["predictions"][0]["predictions"]
        np.testing.assert_allclose([item["score"] for item in found], scores, atol=1e-4)
    assert {choice.label for choice in inferencer.stages.choices.values()} == {"ONNX Runtime fp32"}
    corners, found = exported(model, cfg, tmp_path / "export", pixels, sample.text)[:2]
    torch.testing.assert_close(found[0].sort(descending=True)[0], scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(corners[..., 2:] - corners[..., :2], 0.9 * boxes[..., 2:], atol=1e-4, rtol=0)


@torch.no_grad()
def test_behind_the_cache_a_detectors_own_necks_run_and_its_encoders_do_not(setting):
    cfg, loader = setting
    model, calls = model_of(cfg, "OwnNecks"), []
    raw, cached = DATASETS.build(loader["dataset"]), with_feature_cache(loader, model, cfg)["dataset"]
    expected = model(**model.data_preprocessor(pseudo_collate([raw[0]])), mode="tensor")
    for encoder in (model.backbone, model.language_model):
        encoder.register_forward_hook(lambda *_: calls.append(1))
    found = model(**model.data_preprocessor(pseudo_collate([cached[0]])), mode="tensor")
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    assert not calls


def test_mirrored_features_need_the_usual_image_stage(setting):
    setting[0].model.feature_augment = dict(type="MirrorFeatures")
    with pytest.raises(GroundingError, match="override `apply_neck`"):
        model_of(setting[0], "OwnStages")


def test_a_detector_in_one_piece_needs_no_parts_and_no_weights(setting, tmp_path):
    cfg, _ = setting
    cfg.model = dict(type="InOnePiece", data_preprocessor=cfg.model.data_preprocessor)
    model, cfg = load_model(cfg, device="cpu")
    image = tmp_path / "scenes/00000.png"
    inferencers = [GroundingInferencer.from_model(model, cfg, fast=fast) for fast in (False, True)]
    plain, fast = (
        each(image, "the red one", threshold=0, return_datasamples=True)["predictions"][0] for each in inferencers
    )
    torch.testing.assert_close(fast.pred_instances.scores, plain.pred_instances.scores)
    assert {choice.label for choice in inferencers[1].stages.choices.values()} == {"ONNX Runtime fp32"}
    pixels = inferencers[0].pipeline(np.array(scenes.Image.open(image))).pixels
    (rows,) = exported(model, cfg, tmp_path / "export", pixels, "the red one")
    torch.testing.assert_close(rows[0, :, 4], plain.pred_instances.scores)


def test_mmdets_mark_for_a_bare_text_is_no_phrase(setting):
    cfg, loader = setting
    model = model_of(cfg, "DQDETR")
    batch = model.data_preprocessor(pseudo_collate([DATASETS.build(loader["dataset"])[0]]))
    sample = batch["data_samples"][0]
    sample.set_metainfo({"tokens_positive": -1})
    assert "phrase_scores" not in model.predict(batch["inputs"], [sample])[0].pred_instances
    whole = sample.clone()
    whole.set_metainfo({"tokens_positive": [[[0, len(sample.text)]]]})
    for each in (sample, whole):
        each.gt_instances.labels = torch.zeros_like(each.gt_instances.labels)
    losses = [model.loss(batch["inputs"], [each])["loss_phrase"] for each in (sample, whole)]
    assert losses[0] == losses[1] > 0


def test_predict_runs_the_stages_that_it_is_given(setting):
    cfg, loader = setting
    model = model_of(cfg, "DQDETR").eval()
    batch = model.data_preprocessor(pseudo_collate([DATASETS.build(loader["dataset"])[0]]))
    stages = mock.Mock(wraps=build_stages(model))
    plain, staged = (
        model.predict(batch["inputs"], [batch["data_samples"][0].clone()], stages=each)[0].pred_instances
        for each in (None, stages)
    )
    assert [call[0] for call in stages.method_calls] == ["extract_feat", "encode_tokens", "ground"]
    torch.testing.assert_close(staged.bboxes, plain.bboxes, atol=1e-3, rtol=0)
    assert staged.spans == plain.spans


def test_the_inferencer_calls_a_detectors_own_predict(setting):
    class BestOnly(DQDETR):
        def predict(self, batch_inputs, samples):
            for sample in super().predict(batch_inputs, samples):
                sample.pred_instances = sample.pred_instances[:1]
            return samples

    cfg, _ = setting
    model, image = model_of(cfg, "DQDETR"), np.zeros((9, 9))
    every = GroundingInferencer.from_model(model, cfg)(image, "red", threshold=0)["predictions"][0]["predictions"]
    model.__class__ = BestOnly
    (best,) = GroundingInferencer.from_model(model, cfg)(image, "red", threshold=0)["predictions"][0]["predictions"]
    assert len(every) > 1 and best["box"] == pytest.approx(every[0]["box"], abs=1e-3)


def test_training_splits_each_text_once(setting):
    cfg, loader = setting
    model, data = model_of(cfg, "DQDETR").train(), DATASETS.build(loader["dataset"])
    batch = model.data_preprocessor(pseudo_collate([data[0], data[1]]), True)
    with mock.patch("mmground.models.detector.split_prompts", wraps=split_prompts) as split:
        model.loss(batch["inputs"], batch["data_samples"])
    assert split.call_count == 2


def test_asking_for_rounds_leaves_the_callers_model_alone():
    cfg = load_config(config_path("resc_shapes"))
    model = build_model(cfg)
    answer = GroundingInferencer.from_model(model, cfg, rounds=True)(np.zeros((9, 9)), "red", return_datasamples=True)
    assert "word_attention" in answer["predictions"][0].pred_instances
    assert "with_rounds" not in model.test_cfg


HOST = """
import sys, numpy
from mmengine.registry import RUNNERS
from mmground import GroundingInferencer, config_path
from mmground.toolkit.model_zoo.loading import load_config
from mmground.compat import allocator
cfg = load_config(config_path("resc_shapes"), dict(work_dir="run"))
for owns_process in (None, True):
    cfg.env_cfg.update(dict(owns_process=True) if owns_process else {})
    GroundingInferencer.from_model(RUNNERS.build(cfg).model, cfg)(numpy.zeros((9, 9)), "red")
    print("HOST", sys.excepthook is not sys.__excepthook__, allocator.is_tuned == allocator.is_needed())
"""


def test_a_program_keeps_its_exception_hook_and_allocator_until_it_opts_in(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", HOST], cwd=tmp_path, text=True)
    before, after = (line.split()[1:] for line in output.splitlines() if line.startswith("HOST"))
    assert (before[0], after) == ("False", ["True", "True"])
    assert before[1] == "False" or sys.platform != "linux"
