"""What a run at full size meets, and a small one seldom does."""

import json
import uuid

import pytest
import torch
from mmdet.registry import DATASETS, RUNNERS
from mmengine.config import Config
from mmengine.hooks import Hook
from PIL import Image

from mmground.errors import GroundingError
from mmground.toolkit.model_zoo.loading import config_scope, load_config

BOX = [10, 10, 30, 30]


@pytest.fixture
def data(tmp_path):
    """Writes a line for each list of boxes, on a new image. The last line gets any other keys."""

    def write(*samples, **keys):
        Image.new("RGB", (64, 64), "red").save(tmp_path / (image := f"{uuid.uuid4().hex}.png"))
        lines = [
            {"image": image, "text": "the circle", "phrases": [{"text": "the circle", "boxes": boxes}]}
            for boxes in samples
        ]
        lines[-1].update(keys)
        (path := tmp_path / f"{uuid.uuid4().hex}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return {"_delete_": True, "type": "GroundingDataset", "ann_file": str(path)}

    return write


@pytest.fixture
def runner(tmp_path, monkeypatch, data):
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs

    def build(model, train, val=None, **options):
        cfg = load_config(f"{model}_shapes")
        sets = {"train": (train, cfg.train_pipeline), "val": (val or data([BOX]), cfg.test_pipeline)}
        cfg.merge_from_dict({f"{name}_dataloader.dataset": {**d, "pipeline": p} for name, (d, p) in sets.items()})
        cfg.merge_from_dict({"work_dir": str(tmp_path / "run"), "experiment_name": uuid.uuid4().hex, **options})
        return RUNNERS.build(cfg)

    return build


def test_a_wrongly_stated_size_is_skipped_and_counted_when_asked(runner, data, capsys):
    samples = data([BOX], [BOX], [BOX], width=80, height=64)
    with pytest.raises(GroundingError, match="given for 80x64"):
        runner("dq-detr", samples).train()
    run = runner("dq-detr", {**samples, "skip_bad_samples": True})
    run.train()
    assert len(run.train_dataloader.dataset) == 2 and "Skipped 1 sample for its image" in capsys.readouterr().out


def test_data_that_cannot_be_learnt_or_scored_shows_before_the_first_step(runner, data):
    for model, train, val, cause in (
        ("resc", [], [BOX], "training data has no box"),
        ("dq-detr", [], [BOX], "training data has no box"),
        ("dq-detr", [BOX], [], "validation data"),
        ("dq-detr", [BOX] * 9, [BOX], "more boxes than the 8 queries, up to 9; raise"),
    ):
        run = runner(model, data(train), data(val))
        with pytest.raises(GroundingError, match=cause):
            run.train()
        assert run.iter == 0
    (run := runner("dq-detr", data([BOX] * 9, [BOX]), **{"model.bbox_head.matcher.drop_extra_boxes": True})).train()
    assert run.iter > 0


def test_a_validation_image_that_is_trained_on_is_refused_unless_the_data_is_the_same(runner, data, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "both.png")
    (tmp_path / "link.png").symlink_to("both.png")
    train, val = data([BOX], [BOX], image="both.png"), data([BOX], [BOX], image="link.png")
    with pytest.raises(GroundingError, match=r"1 validation images are in the training data too, such as .*both\.png"):
        runner("resc", train, val).train()
    for other in (train, {**val, "exclude_images": ["link.png"]}):
        (run := runner("resc", train, other)).train()
        assert run.iter > 0


def test_the_matcher_itself_refuses_more_boxes_than_queries(runner, data):
    with pytest.raises(GroundingError, match="it has 9 boxes, and the model has 8 queries"):
        runner("dq-detr", data([BOX], [BOX] * 9), runner_type="Runner").train()


def test_the_items_of_a_list_have_the_queries_to_themselves(runner, data):
    phrases = [{"text": name, "boxes": [BOX] * 8} for name in ("circle", "square")]
    run = runner("dq-detr", data([], text="circle . square", phrases=phrases))
    run.train()
    assert run.iter == 1


def test_loader_workers_draw_anew_in_each_epoch(runner, data):
    run = runner("dq-detr", data([BOX]), **{"train_cfg.max_epochs": 3, "train_dataloader.num_workers": 1})
    run._train_dataloader.dataset.pipeline.insert(2, dict(type="BoxKeepingAffine"))
    boxes = []

    class Recorder(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            boxes.append(tuple(data_batch["data_samples"][0].gt_instances.bboxes.tensor[0].tolist()))

    run.register_hook(Recorder())
    run.train()
    assert len(set(boxes)) == 3


def test_the_papers_pipeline_drops_a_box_outside_the_image(data):
    cfg = load_config("dq-detr_r50_4xb4-24e_flickr30k")
    options = {"ann_file": data([BOX, [70, 10, 90, 30]])["ann_file"], "pipeline": cfg.train_pipeline}
    with config_scope(cfg):
        dataset = DATASETS.build({"type": "GroundingDataset", **options})
    for _ in range(5):
        boxes = dataset[0]["data_samples"].gt_instances.bboxes
        assert len(boxes) == 1 and boxes.widths[0] > 1


def test_one_round_per_word_runs_its_norm_as_often_as_the_longest_text_of_any_rank(monkeypatch):
    from resc import RecursiveFusion

    monkeypatch.setattr("resc.rounds.all_reduce", lambda steps, _: steps.fill_(5))
    block, calls = RecursiveFusion(8, sub_query=dict(type="PerWordSubQuery")), []
    norm = next(module for module in block.modules() if isinstance(module, torch.nn.BatchNorm2d))
    norm.register_forward_hook(lambda *_: calls.append(1))
    rounds = block(torch.randn(2, 8, 4, 4), torch.randn(2, 3, 8), torch.tensor([[True, True, False]] * 2))
    rounds.maps[-1].sum().backward()
    assert len(calls) == 5 and torch.equal(rounds.maps[1], rounds.maps[-1])
    assert all(parameter.grad.isfinite().all() for parameter in block.parameters())


def test_a_bundled_model_pins_its_encoders_and_notices_a_changed_one():
    from mmground.engine.settings_check import check_encoders
    from mmground.toolkit.model_zoo.loading import load_model
    from mmground.utils.catalog import weights_path

    model, _ = load_model("resc-tiny")
    assert len(model.backbone.revision) == len(model.language_model.revision) == 40
    next(model.language_model.parameters())[0, 0] += 1e-3
    with pytest.raises(GroundingError, match="`language_model` is not the encoder"):
        check_encoders(model, weights_path("resc-tiny"))
