"""mmdet's transforms keep the labels true or are refused, and ours move the masks."""

import numpy as np
import pytest
import torch
from mmdet.datasets.transforms import Albu
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope

import mmground.register  # noqa: F401
from mmground.decoding import Prompt
from mmground.engine.preflight import with_true_labels
from mmground.errors import GroundingError
from mmground.models.samples import prompt_sample
from mmground.spans import phrase_text
from support.mmdet_data import colour_at, data_set, mmdet_files  # noqa: F401

pytestmark = pytest.mark.usefixtures("mmdet_files")
LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
LOAD_MASKS = [LOAD[0], dict(type="LoadAnnotations", with_mask=True)]
PACK = dict(type="PackDetInputs")  # without the text among its keys
SIZE = dict(img_scale=(96, 32))
MIXING = [
    dict(type="Mosaic", center_ratio_range=(1, 1), **SIZE),
    dict(type="CachedMosaic", center_ratio_range=(1, 1), **SIZE),
    dict(type="MixUp", ratio_range=(1, 1), flip_ratio=1.0, **SIZE),
    dict(type="CopyPaste"),
]
TURNING = [
    dict(type="Rotate", min_mag=10.0, max_mag=10.0),
    dict(type="RandomAffine", max_translate_ratio=0, scaling_ratio_range=(1, 1)),
    dict(type="ShearX", min_mag=5.0, max_mag=5.0),
    dict(type="RandomFlip", prob=1.0, direction="vertical"),
]
RECOLOURING = [dict(type="PhotoMetricDistortion"), dict(type="YOLOXHSVRandomAug"), dict(type="Invert")]
ALLOWED = [
    dict(type="Resize", scale=(50, 70)),
    dict(type="RandomResize", scale=[(96, 32), (192, 64)]),
    dict(type="FixShapeResize", width=128, height=64),
    dict(type="Pad", size=(128, 64)),
    dict(type="Expand", prob=1.0),
    dict(type="RandomCrop", crop_size=(30, 70)),
    dict(type="MinIoURandomCrop"),
    dict(type="RandomShift", prob=1.0, max_shift_px=5),
    dict(type="TranslateX"),
    dict(type="Brightness", min_mag=0.5),
    dict(type="Contrast", min_mag=0.5),
    dict(type="Sharpness"),
]


def name_of(step):
    return step["type"]


def built(dataset):
    init_default_scope("mmdet")
    np.random.seed(0)
    return with_true_labels(dict(dataset=dataset), torch.nn.Identity())["dataset"]


def mixed(name, steps, first=()):
    load = LOAD_MASKS if name == "CocoDataset" and steps[0]["type"] == "CopyPaste" else LOAD
    return dict(type="MultiImageMixDataset", dataset=data_set(name, [*load, *first]), pipeline=[*steps, PACK])


def pairs(packed):
    """The words of each box, and the colour under it, from left to right."""
    sample = packed["data_samples"]
    rows = sorted(zip(sample.gt_instances.bboxes.numpy().tolist(), sample.gt_instances.labels.tolist(), strict=True))
    words = [phrase_text(sample.text, spans) for spans in sample.tokens_positive]
    return [(words[label], colour_at(packed["inputs"], box)) for box, label in rows]


@pytest.mark.parametrize("step", ALLOWED, ids=name_of)
def test_allowed_steps_keep_a_caption_true(step):
    dataset = built(data_set("ODVGDataset-VG", [*LOAD, step, dict(type="LoadTextAnnotations"), PACK]))
    assert {pair for _ in range(5) for pair in pairs(dataset[0])} == {("left red", "red"), ("right blue", "blue")}


@pytest.mark.parametrize("name", ["GroundingDataset", "ODVGDataset-VG", "Flickr30kDataset"])
@pytest.mark.parametrize("wrapper", [None, "RandomApply", "RandomOrder", "RandomChoice"])
def test_a_flip_exchanges_the_sides_in_the_caption(name, wrapper):
    step = dict(type="RandomFlip", prob=1.0)
    if wrapper:
        settings = {"RandomApply": dict(prob=1.0), "RandomChoice": dict(transforms=[[step]])}.get(wrapper, {})
        step = {"type": wrapper, "transforms": [step], **settings}
    assert pairs(built(data_set(name, [*LOAD, step, PACK]))[0]) == [("left blue", "blue"), ("right red", "red")]


def test_our_data_set_applies_the_rule_without_our_runner():
    init_default_scope("mmdet")
    flip = dict(type="RandomFlip", prob=1.0)
    assert pairs(DATASETS.build(data_set("GroundingDataset", [*LOAD, flip, PACK]))[0])[0] == ("left blue", "blue")
    with pytest.raises(GroundingError, match="Rotate"):
        DATASETS.build(data_set("GroundingDataset", [*LOAD, TURNING[0], PACK]))


def test_a_flip_exchanges_the_sides_in_class_prompts():
    steps = [*LOAD, dict(type="RandomFlip", prob=1.0), PACK]
    dataset = built(data_set("GroundingDataset-classes", steps, class_prompts={"red": "left hand"}))
    assert dataset[0]["data_samples"].class_prompts == ["green", "right hand", "yellow", "blue"]


@pytest.mark.parametrize("name", ["GroundingDataset", "ODVGDataset-VG"])
@pytest.mark.parametrize("step", [*MIXING, *TURNING, *RECOLOURING], ids=name_of)
def test_other_steps_are_refused_on_captions(name, step):
    nested = dict(type="RandomChoice", transforms=[[ALLOWED[0]], [step]])
    for dataset in (mixed(name, [step]), data_set(name, [*LOAD, nested, PACK])):
        with pytest.raises(GroundingError, match=f"^{step['type']} could make a text false.*BoxKeepingAffine"):
            built(dict(type="RepeatDataset", times=2, dataset=dataset))


def test_albu_is_refused_on_captions():
    step = Albu.__new__(Albu)  # its constructor needs albumentations
    with pytest.raises(GroundingError, match=r"^Albu could"):
        built(data_set("ODVGDataset-VG", [*LOAD, step, PACK]))


@pytest.mark.parametrize("step", [*MIXING, *TURNING], ids=name_of)
def test_they_are_true_on_a_shared_class_list(step):
    is_cached = step["type"].startswith("Cached")  # it needs no wrapper
    dataset = built(data_set("CocoDataset", [*LOAD, step, PACK]) if is_cached else mixed("CocoDataset", [step]))
    assert {pair for _ in range(6) for pair in pairs(dataset[0])} == {("red", "red"), ("blue", "blue")}


def test_mixing_is_refused_once_class_lists_differ():
    sample_classes = dict(type="RandomSamplingNegPos", tokenizer_name="bert-base-uncased")
    assert len(pairs(built(mixed("ODVGDataset-OD", [MIXING[0], sample_classes]))[0])) == 8
    other = data_set("CocoDataset", LOAD, metainfo=dict(classes=("red", "blue")))
    joined = dict(type="ConcatDataset", datasets=[data_set("CocoDataset", LOAD), other], ignore_keys=["classes"])
    for dataset in (
        mixed("ODVGDataset-OD", MIXING[:1], [sample_classes]),
        mixed("ODVGDataset-OD", [sample_classes, MIXING[0]]),
        mixed("CocoDataset", MIXING[:1]) | {"dataset": joined},
    ):
        with pytest.raises(GroundingError, match=r"^Mosaic could"):
            built(dataset)


def test_classes_past_the_budget_of_tokens_go_with_their_masks():
    step = dict(type="RandomSamplingNegPos", tokenizer_name="bert-base-uncased", max_tokens=2)
    packed = built(data_set("CocoDataset", [*LOAD_MASKS, step, PACK]))[0]
    [(words, colour)], truth = pairs(packed), packed["data_samples"].gt_instances
    assert words == colour and truth.masks.get_bboxes("hbox").tensor.tolist() == truth.bboxes.tensor.tolist()


def test_a_step_of_ones_own_runs_as_it_is():
    def darken(results):
        return {**results, "img": results["img"] // 2}

    assert built(data_set("GroundingDataset", [*LOAD, darken, PACK]))[0]["inputs"].max() == 127


@pytest.mark.parametrize("as_bitmaps", [True, False])
@pytest.mark.parametrize(
    "step",
    [
        dict(type="Letterbox", size=131),
        dict(type="ResizeToGrid", long_side=128, min_short_side=64),
        dict(type="BoxKeepingAffine", rotate=20),
        dict(type="BoxKeepingCrop", min_size=20, max_size=70),
        dict(type="GroundingFlip", prob=1),
    ],
    ids=name_of,
)
def test_masks_follow_the_pixels(step, as_bitmaps):
    load = [LOAD[0], dict(LOAD_MASKS[1], poly2mask=as_bitmaps)]
    dataset = built(data_set("CocoDataset", [*load, step, dict(type="PackGroundingInputs")]))
    for _ in range(4):
        packed = dataset[0]
        blue, _, red = packed["inputs"].numpy() > 140
        sample = packed["data_samples"]
        for mask, pixels in zip(sample.gt_instances.masks.to_ndarray() > 0, (red, blue), strict=True):
            assert (mask & pixels).sum() > 0.9 * (mask | pixels).sum()
    only_blue = prompt_sample(sample, Prompt("blue", {3: [(0, 4)]})).gt_instances
    assert only_blue.labels.tolist() == [0]
    assert np.array_equal(only_blue.masks.to_ndarray(), sample.gt_instances.masks.to_ndarray()[1:])
