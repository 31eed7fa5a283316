import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError
from mmground.formats import rle
from mmground.formats.predictions import Predictions, read_predictions, write_predictions


def whole(patch, height, width):
    image = np.zeros((height, width), np.uint8)
    image[patch.top :, patch.left :][: patch.is_inside.shape[0], : patch.is_inside.shape[1]] = patch.is_inside
    return image


@pytest.mark.parametrize("seed", range(4))
def test_a_patch_is_coded_as_pycocotools_codes_the_whole_image(seed):
    chance = np.random.default_rng(seed)
    for _ in range(150):
        size = chance.integers(1, chance.choice([4, 300]), 2)
        sides = chance.integers(1, size + 1)
        top, left = chance.integers(0, size - sides + 1).tolist()
        patch = rle.Patch(chance.random(sides) < chance.choice([0, 0.02, 0.5, 1]), left, top)
        image, mask = whole(patch, *size), rle.encode(patch, *size.tolist())
        assert mask["counts"].encode() == coco_mask.encode(np.asfortranarray(image))["counts"]
        assert np.array_equal(whole(rle.decode(mask), *size), image)
        assert rle.area(mask) == image.sum()


def test_a_predictions_file_keeps_masks_with_their_boxes(tmp_path):
    mask = rle.encode(rle.Patch(np.ones((2, 3), bool), 1, 1), 5, 6)
    boxes = np.array([[0, 0, 1, 1], [1, 1, 4, 3]], float)
    write_predictions(tmp_path / "p.jsonl", [Predictions("a", boxes, np.array([0.1, 0.9]), masks=[None, mask])])
    ((_, read),) = read_predictions(tmp_path / "p.jsonl")
    assert read.masks == [mask, None] and coco_mask.toBbox(mask).tolist() == [1, 1, 3, 2]


@pytest.mark.parametrize(
    "mask, cause",
    [
        ([[0, 0, 1, 1, 0, 1]], "compressed RLE"),
        ({"size": [5, 6], "counts": [30]}, "compressed RLE"),
        ({"size": [5, 0], "counts": "0"}, "height and width"),
        ({"size": [10**5, 10**5], "counts": "0"}, "height and width"),
        *(({"size": [5, 6], "counts": counts}, "damaged") for counts in ("", "6", "n", "o" * 40 + "0", "N!")),
    ],
)
def test_a_bad_mask_is_refused_by_its_place(tmp_path, mask, cause):
    line = {"id": "a", "predictions": [{"box": [0, 0, 1, 1], "score": 1, "mask": mask}]}
    (tmp_path / "p.jsonl").write_text(json.dumps(line))
    with pytest.raises(GroundingError, match=f"sample 'a'.*prediction 0.*{cause}"):
        list(read_predictions(tmp_path / "p.jsonl"))
