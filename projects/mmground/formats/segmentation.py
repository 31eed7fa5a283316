"""COCO's `segmentation`, in any of its three forms, as a compressed RLE."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError
from mmground.formats import fields, rle
from mmground.formats.limits import check_limit
from mmground.utils.images import MAX_PIXELS

_NAME = '"segmentation"'


def as_rle(value: Any, width: int | None, height: int | None) -> rle.Rle | None:
    """None for an empty one. pycocotools trusts its input, so all of that is checked first."""
    if not value:
        return None
    if isinstance(value, list) and all(isinstance(part, dict) and part for part in value):  # as ReferItGame has them
        parts: list[Any] = [as_rle(part, width, height) for part in value]
        if any(part["size"] != parts[0]["size"] for part in parts):
            raise GroundingError(f"the parts of a {_NAME} differ in size")
        return _with_text(coco_mask.merge(parts))
    if not isinstance(value, dict):
        return _of_polygons(value, width, height)
    if isinstance(counts := value.get("counts"), list):
        size = [fields.as_size(side, "a mask's size") or 0 for side in fields.as_list(value.get("size"), '"size"')]
        is_whole = all(type(run) is int and 0 <= run <= MAX_PIXELS for run in counts)
        if len(size) != 2 or not is_whole or sum(counts) != size[0] * size[1]:
            raise GroundingError(f"the counts of a mask are damaged, or are not for its size {size}")
        value = _with_text(coco_mask.frPyObjects({"size": size, "counts": counts}, *size))
    rle.run_lengths(value)
    return value


def _of_polygons(value: Any, width: int | None, height: int | None) -> rle.Rle | None:
    if width is None or height is None:
        raise GroundingError(f'the polygons of a {_NAME} need their image\'s "width" and "height"')
    check_limit(width * height, MAX_PIXELS, "pixels in a mask")
    outlines = (fields.as_list(each, f"a polygon of {_NAME}") for each in fields.as_list(value, _NAME))
    polygons = [[fields.as_number(number, f"each number of {_NAME}") for number in each] for each in outlines]
    if not (polygons := [each for each in polygons if len(each) >= 6]):
        return None
    if any(np.abs(each).max() > 2 * max(width, height) for each in polygons):
        raise GroundingError(f"a polygon of {_NAME} reaches far outside its image, which is {width}x{height}")
    return _with_text(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))


def _with_text(mask: dict[str, Any]) -> rle.Rle:
    return {"size": list(map(int, mask["size"])), "counts": mask["counts"].decode()}
