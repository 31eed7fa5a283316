import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError
from mmground.toolkit.inference.postprocessing.masks import Masker

BOXES = [[20, 30, 120, 130], [180, 40, 300, 150]]


@pytest.fixture
def masker(small_masker):
    return small_masker


@pytest.fixture(scope="module")
def scene():
    """A disc and a triangle, with their true masks."""
    labels = Image.new("L", (320, 180))
    ImageDraw.Draw(labels).ellipse(BOXES[0], 1)
    ImageDraw.Draw(labels).polygon([(180, 150), (300, 150), (240, 40)], 2)
    colours = np.array([[200, 200, 190], [200, 30, 30], [20, 60, 200]], np.uint8)
    return colours[np.array(labels)], np.stack([np.array(labels) == 1, np.array(labels) == 2], -1)


def overlaps(masks, truth):
    return coco_mask.iou(masks, coco_mask.encode(np.asfortranarray(truth, np.uint8)), [0] * truth.shape[2]).diagonal()


def test_masks_follow_shapes_and_the_image_is_encoded_once(masker, scene):
    calls, _ = [], masker(scene[0][::-1], BOXES)
    with masker.network.vision_encoder.register_forward_hook(lambda *_: calls.append(1)):
        masks = masker(scene[0], BOXES * 3)
        assert masker(scene[0], []) == [] and masker(scene[0].copy(), BOXES * 3) == masks
    assert len(calls) == 1 and all(mask["size"] == [180, 320] for mask in masks)
    assert (overlaps(masks, np.tile(scene[1], 3)) > 0.9).all()


def test_a_window_gives_small_things_their_masks_in_the_whole_image(masker, scene):
    rgb, truth = (np.pad(part, ((1500, 900), (2000, 700), (0, 0))) for part in scene)
    masks = masker(rgb, np.add(BOXES, [2000, 1500] * 2), (2000, 1500, 2320, 1680))
    assert (overlaps(masks, truth) > 0.9).all()


def test_no_mask_is_empty_even_for_a_box_without_area_at_the_edge(masker, scene):
    assert coco_mask.area(masker(scene[0], [[320, 180, 320, 180], [0, 0, 0, 50], [-9, -9, 999, 999]])).all()


def test_an_old_transformers_gets_one_message(monkeypatch):
    monkeypatch.setattr("mmground.toolkit.inference.postprocessing.masks.transformers", object())
    with pytest.raises(GroundingError, match="`masks` extra"):
        Masker()
