"""Masks as COCO's compressed run lengths: `{"size": [height, width], "counts": "..."}`, column by column.

A mask is worked on as a `Patch`, so that a small object in a large image takes little memory.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError
from mmground.utils.images import MAX_PIXELS

Rle: TypeAlias = dict[str, Any]
_FORM = 'a mask is COCO\'s compressed RLE, {"size": [height, width], "counts": "..."}'
_LONGEST_NUMBER = 7  # characters, of five bits each


class Patch(NamedTuple):
    """A rectangle of an image, outside which the mask is empty."""

    is_inside: np.ndarray  # (H, W) bool
    left: int
    top: int


def encode(patch: Patch, height: int, width: int) -> Rle:
    """The mask of an image of this size."""
    columns, rows = np.nonzero(np.diff(patch.is_inside.T, axis=1, prepend=False, append=False))
    edges, repeats = np.unique((columns + patch.left) * height + rows + patch.top, return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]  # a run may go on into the next column
    runs = {"size": [height, width], "counts": np.diff(edges, prepend=0, append=height * width).tolist()}
    return {"size": [height, width], "counts": coco_mask.frPyObjects(runs, height, width)["counts"].decode()}


def decode(rle: Rle) -> Patch:
    """The smallest patch that holds the mask."""
    height, edges = rle["size"][0], run_lengths(rle).cumsum()
    starts, stops = edges[:-1:2], edges[1::2]
    starts, stops = starts[stops > starts], stops[stops > starts]
    if not len(starts):
        return Patch(np.zeros((0, 0), bool), 0, 0)
    left, right = starts[0] // height, (stops[-1] - 1) // height + 1
    wraps = (starts // height != (stops - 1) // height).any()
    top, bottom = (0, height) if wraps else ((starts % height).min(), ((stops - 1) % height).max() + 1)
    firsts = (starts // height - left) * (bottom - top) + starts % height - top
    steps = np.zeros((right - left) * (bottom - top) + 1, np.int8)
    steps[firsts] += 1
    steps[firsts + stops - starts] -= 1
    return Patch(steps[:-1].cumsum(dtype=np.int8).reshape(right - left, -1).T > 0, int(left), int(top))


def area(rle: Rle) -> int:
    return int(run_lengths(rle)[1::2].sum())


def run_lengths(rle: Any) -> np.ndarray:
    """The lengths of the runs outside and inside the mask, in turn. pycocotools would trust a damaged string."""
    size, counts = (rle.get("size"), rle.get("counts")) if isinstance(rle, dict) else (None, None)
    if not (isinstance(size, (list, tuple)) and len(size) == 2 and isinstance(counts, str) and counts.isascii()):
        raise GroundingError(_FORM)
    if not all(type(side) is int and side > 0 for side in size) or size[0] * size[1] > MAX_PIXELS:
        raise GroundingError(f"a mask's size is its image's height and width, up to {MAX_PIXELS:,} pixels, not {size}")
    damaged = GroundingError(f"the counts of a mask are damaged, or are not for its size {list(size)}")
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes & 32 == 0) + 1
    digits = np.diff(ends, prepend=0)
    if not len(ends) or ends[-1] != len(codes) or (codes >> 6).any() or digits.max() > _LONGEST_NUMBER:
        raise damaged
    places = np.arange(len(codes)) - np.repeat(ends - digits, digits)
    runs = np.add.reduceat((codes & 31) << 5 * places, ends - digits) - (codes[ends - 1] >> 4 << 5 * digits)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()  # each is stored against the last of its kind
    if runs.min() < 0 or runs.sum() != size[0] * size[1]:
        raise damaged
    return runs
