"""mmdet's data sets under our models, with the pipelines of its Grounding DINO configs as they ship."""

import json
import random
import uuid

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, MODELS, RUNNERS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

import mdetr  # noqa: F401
from mmground.datasets.mmdet_data import read_record
from mmground.engine.preflight import with_true_labels
from mmground.errors import GroundingError
from mmground.formats import read_records
from mmground.models.targets import build_targets
from mmground.spans import phrase_text
from resc.targets import prompt_targets
from support.mmdet_data import BOXES, CLASSES, DATA_SETS, colour_at, data_set, mmdet_config, mmdet_files  # noqa: F401

pytestmark = pytest.mark.usefixtures("mmdet_files")


@pytest.fixture(scope="module")
def pipelines():
    pretrain = mmdet_config("mm_grounding_dino/grounding_dino_swin-t_pretrain_obj365.py")
    finetune = mmdet_config("grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py")
    flickr = mmdet_config("mm_grounding_dino/flickr30k/grounding_dino_swin-t-pretrain_flickr30k.py")
    return {
        "pretrain": pretrain.train_pipeline,
        "finetune": finetune.train_pipeline,
        "test": pretrain.test_pipeline,
        "flickr": flickr.test_pipeline,
    }


@pytest.fixture(scope="module")
def configs(repo):
    """The demos with a stride of 32, since mmdet's pipelines give large images."""
    init_default_scope("mmdet")
    found = {name: Config.fromfile(repo / f"configs/demo/{name}_shapes.py") for name in ("dq-detr", "resc")}
    for cfg in found.values():
        sizes = [8, 8, *cfg.model.backbone.config.hidden_sizes]
        cfg.model.backbone.config.update(embedding_size=8, hidden_sizes=sizes, depths=[1, 1, 1])
    found["mdetr"] = Config(found["dq-detr"].to_dict())
    del found["mdetr"].model.bbox_head
    found["mdetr"].model.update(type="MDETR", embed_dims=64, num_queries=8, num_layers=1, feedforward_dims=32)
    found["mdetr"].model.encoder.update_image = True
    return found


@pytest.fixture(scope="module")
def models(configs):
    return {name: MODELS.build(cfg.model) for name, cfg in configs.items()}


def pairs_for_the_loss(model, samples):
    """The words and the box of each target, as the model's `loss` builds them."""
    batch = model.tokenize(samples)
    if not model.reading.finds_phrases:
        texts = [prompt.text for prompt in batch.prompts[0]]
        targets = prompt_targets(samples, [texts], [0])
        rows = zip(targets.rows, targets.boxes, targets.weights, strict=True)
        return [(texts[row], box) for row, box, weight in rows if weight]
    texts, parts = model.encode_texts(batch)[0], batch.prompt_samples()
    targets = build_targets(parts, texts)
    boxes = bbox_cxcywh_to_xyxy(targets.boxes[targets.is_real]) * torch.tensor(samples[0].img_shape[::-1]).repeat(2)
    spans = (texts.offsets[row][mask] for row, mask in zip(targets.rows, targets.tokens[targets.is_real], strict=True))
    return [
        (phrase_text(parts[row].text, each.tolist()), box)
        for row, each, box in zip(targets.rows, spans, boxes, strict=True)
    ]


@pytest.mark.parametrize("pipeline", ["pretrain", "finetune"])
@pytest.mark.parametrize("name", DATA_SETS)
def test_true_pairs_reach_the_loss(name, pipeline, pipelines, models):
    dataset = with_true_labels(dict(dataset=data_set(name, pipelines[pipeline])), models["resc"])["dataset"]
    is_classes, seen = name.endswith(("OD", "CocoDataset", "classes")) and "Ref" not in name, set()
    for seed in range(6):
        np.random.seed(seed)
        random.seed(seed)
        packed = dataset[0]
        sample = models["resc"].data_preprocessor(pseudo_collate([packed]), True)["data_samples"][0]
        sides = {"red": "right ", "blue": "left "} if sample.flip else {"red": "left ", "blue": "right "}
        for model in models.values():
            pairs = pairs_for_the_loss(model, [sample])
            colours = [colour_at(packed["inputs"], box) for _, box in pairs]
            assert len(pairs) == len(sample.gt_instances)
            assert [words for words, _ in pairs] == [each if is_classes else sides[each] + each for each in colours]
            seen |= {(colour, sample.flip) for colour in colours}
        assert not is_classes or sample.text.count("red") <= 1  # mmdet also draws a present class as an absent one
    assert {("blue", False), ("blue", True)} <= seen


@pytest.mark.parametrize("model", ["dq-detr", "resc", "mdetr"])
def test_a_run_trains_and_scores_on_all_of_them(model, configs, pipelines, monkeypatch):
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")
    names = list(DATA_SETS)[:5]
    train = [data_set(name, pipelines["pretrain"]) for name in names]
    test = [data_set(name, pipelines["flickr" if "Flickr" in name else "test"], test_mode=True) for name in names]
    cfg = Config(configs[model].to_dict())
    for key, parts in {"train_dataloader": train, "val_dataloader": test[:1], "test_dataloader": test}.items():
        dataset = dict(type="ConcatDataset", datasets=parts, ignore_keys=["classes", "palette"])
        cfg[key] = dict(batch_size=2, sampler=dict(type="DefaultSampler", shuffle=False), dataset=dataset)
    cfg.val_evaluator = cfg.test_evaluator = dict(type="PhraseRecallMetric", outfile="found.jsonl")
    cfg.update(work_dir="run", experiment_name=uuid.uuid4().hex)
    runner = RUNNERS.build(cfg)
    runner.train()
    assert runner.iter == 3 and np.isfinite(runner.message_hub.get_scalar("train/loss").current())
    assert 0 <= runner.test()["any_box/R@1"] <= 100
    with open("found.jsonl") as lines:
        assert {json.loads(line)["id"] for line in lines} == {7, 8, 9, "od.jsonl:1", "vg.jsonl:1"}


@pytest.mark.parametrize("name", DATA_SETS)
def test_the_ground_truth_of_a_test_is_true(name, pipelines, models):
    loader = dict(dataset=data_set(name, [*pipelines["test"]], test_mode=True))
    sample = with_true_labels(loader, models["resc"])["dataset"][0]["data_samples"]
    words = [phrase_text(sample.text, sample.tokens_positive[label]) for label in sample.gt_instances.labels]
    found = {
        each.split()[-1]: box for each, box in zip(words, sample.gt_instances.bboxes.numpy().tolist(), strict=True)
    }
    assert found == ({"blue": BOXES["blue"]} if "Ref" in name else BOXES)


@pytest.mark.parametrize("model", ["dq-detr", "resc", "mdetr"])
@pytest.mark.parametrize("name", ["ODVGDataset-OD", "CocoDataset", "MDETRStyleRefCocoDataset"])
def test_a_model_reads_the_forms_without_our_runner(name, model, pipelines, models):
    steps = [step for step in pipelines["pretrain"] if step.type not in ("RandomFlip", "RandomChoice")]
    steps = [step for step in steps if "ODVG" in name or step.type != "RandomSamplingNegPos"]
    packed = DATASETS.build(data_set(name, steps))[0]
    batch = models[model].data_preprocessor(pseudo_collate([packed]), True)
    pairs = pairs_for_the_loss(models[model], batch["data_samples"])
    assert pairs and all(words.split()[-1] == colour_at(packed["inputs"], box) for words, box in pairs)


def sample_of(labels, **fields):
    sample = DetDataSample(metainfo=dict(img_id="odd", img_shape=(32, 96), **fields))
    sample.gt_instances = InstanceData(bboxes=torch.tensor([*BOXES.values()]).float(), labels=torch.tensor(labels))
    return sample


@pytest.mark.parametrize("model", ["dq-detr", "resc", "mdetr"])
@pytest.mark.parametrize(
    ("labels", "phrases"),
    [([0, 2], [[[0, 3]], [[6, 10]]]), ([0, -1], [[[0, 3]]]), ([0, 1], None), ([0, 1], {0: [[0, 3]], 4: [[6, 10]]})],
)
def test_a_label_past_the_phrases_is_refused_by_name(model, labels, phrases, models):
    good = sample_of([0, 1], text="red , blue", tokens_positive=[[[0, 3]], [[6, 10]]])
    samples = [sample_of(labels, text="red , blue", tokens_positive=phrases), good]
    with pytest.raises(GroundingError, match=r"sample 'odd': a box.* label"):
        models[model].loss(torch.zeros(2, 3, 32, 96), samples)


def test_classes_past_the_token_limit_take_several_captions(models):
    names = [f"one {number}" for number in range(100)] + list(CLASSES)
    sample = sample_of([101, 103], text=tuple(names), caption_prompt={"blue": dict(prefix="the ", suffix=" one")})
    pairs = pairs_for_the_loss(models["dq-detr"], [sample])
    assert len(models["dq-detr"].prompts(sample)) > 1
    assert {words: box.round().tolist() for words, box in pairs} == {"red": BOXES["red"], "the blue one": BOXES["blue"]}


def test_a_real_file_gives_the_pairs_of_our_own_reader(real_data):
    def pairs(record):
        phrases, text = record["tokens_positive"], record["text"]
        return sorted((phrase_text(text, phrases[item["bbox_label"]]), item["bbox"]) for item in record["instances"])

    path = real_data / "formats/mdetr/final_flickr_separateGT_val.json"
    theirs = DATASETS.build(dict(type="Flickr30kDataset", ann_file=str(path), data_prefix=dict(img="")))
    found = (read_record(theirs, index) for index in range(len(theirs)))
    assert {each["img_id"]: pairs(each) for each in found} == {
        each["img_id"]: pairs(each) for each in read_records(path)
    }
