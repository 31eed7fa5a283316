"""Small objects in a large image: run overlapping tiles as well as the whole image, and merge the boxes.

The idea is SAHI's (Akyon et al., 2022). Its merging, like that of supervision's slicer, does not know which boxes a
seam has cut, so each part of a large object can stay as an object of its own.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from mmground.errors import GroundingError, ImageError
from mmground.formats.predictions import Predictions
from mmground.scoring.boxes import covered_share
from mmground.toolkit.inference.postprocessing.merging import nms_across, rows_of_phrases

Tile: TypeAlias = int | Literal["auto"] | None  # a side in pixels; 0 is no tiles, and None the model's own choice
Window: TypeAlias = tuple[int, int, int, int]  # xyxy
Sizes: TypeAlias = Sequence[tuple[float, int, int]]  # of each box: the root of its area, and its image's size

SMALLEST_TILE, MAX_TILES = 64, 1_000
_MOST_AUTO_TILES, _MOST_LEARNED_TILES = 64, 24
_OVERLAP = 0.2  # of a side, at least. An object of this size lies whole in some tile
_LEVEL = 4  # an object that the overlap cannot hold is still large enough in a tile of so many sides
_WORTH_IT = 1.25  # an image up to so many sides is seen well enough whole
_EDGE = 0.01  # of a side: a box this near to a seam is cut by it
_SAME_OBJECT_IOU = 0.5
TILED_NMS = 0.4  # the NMS threshold of a tuned class in tiles that no validation has tried
_TOO_SMALL, _LARGE_ENOUGH, _LARGE = 1 / 32, 1 / 20, 1 / 10  # an object's side, of its tile's; OWL-ViT's patch is 1 / 24


def check_tile(tile: Any) -> None:
    is_side = isinstance(tile, Integral) and not isinstance(tile, bool) and (tile == 0 or int(tile) >= SMALLEST_TILE)
    if not (is_side or tile is None or (isinstance(tile, str) and tile == "auto")):
        raise GroundingError(f"a tile is auto, a side of at least {SMALLEST_TILE} pixels, or 0 for none; not {tile!r}")


def parse_tile(text: str | None) -> Tile:
    tile: Any = text and (int(text) if text.strip().isdecimal() and len(text) < 10 else text.strip().lower())
    check_tile(tile)
    return tile


def auto_side(width: int, height: int, input_side: int) -> int:
    """The model's own input size, so that it sees every pixel; more where that would take too many tiles."""
    return _bounded(width, height, input_side, _MOST_AUTO_TILES)


def side_for(objects: Sizes) -> int:
    """The tiles that some labelled objects need by their size alone, or 0."""
    shares = [side / max(width, height) for side, width, height in objects]
    return _side_at(objects, _LARGE_ENOUGH) if shares and np.median(shares) < _TOO_SMALL else 0


def sides_to_try(objects: Sizes) -> list[int]:
    """`side_for`, and then the other sides that may suit some labelled objects, the cheapest first."""
    sides = (_side_at(objects, share) for share in (_LARGE_ENOUGH, _LARGE) if objects)
    return list(dict.fromkeys([side_for(objects), 0, *sides]))


def _side_at(objects: Sizes, share: float) -> int:
    """The tiles of whose side the median object has this share; 0 if those are about as large as the images."""
    sides, widths, heights = np.transpose(objects)
    side = 32 * round(np.median(sides) / share / 32)
    side = _bounded(int(np.median(widths)), int(np.median(heights)), side, _MOST_LEARNED_TILES)
    return side and _bounded(int(widths.max()), int(heights.max()), side, MAX_TILES // 4)


def _bounded(width: int, height: int, side: int, most: int) -> int:
    side = max(side, SMALLEST_TILE)
    while _count(width, height, side) > most:
        side += side // 8
    return side if max(width, height) > _WORTH_IT * side else 0


def _starts(length: int, side: int) -> list[int]:
    count = math.ceil(max(length - side, 0) / (side * (1 - _OVERLAP))) + 1
    return np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()


def _count(width: int, height: int, side: int) -> int:
    return len(_starts(width, side)) * len(_starts(height, side))


def grid(width: int, height: int, side: int) -> list[Window]:
    """Tiles of one size that cover an image evenly, row by row."""
    corners = itertools.product(_starts(height, side), _starts(width, side))
    return [(left, top, min(left + side, width), min(top + side, height)) for top, left in corners]


def windows(width: int, height: int, side: int, name: object = "the image") -> list[Window]:
    """What is run beside the whole image: tiles of this side, then larger ones for the sizes in between."""
    if not 0 < side < max(width, height):
        return []
    if (count := _count(width, height, side)) > MAX_TILES:
        raise ImageError(f"{name}: {count:,} tiles of {side} pixels are past the limit of {MAX_TILES:,}")
    is_far = max(width, height) > 2 * _LEVEL * side
    return grid(width, height, side) + (windows(width, height, _LEVEL * side) if is_far else [])


def window_of(box: Any, among: list[Window]) -> Window | None:
    """Of `windows`, the smallest that holds a box, with the box nearest to its middle."""
    corners, box = np.array(among, float).reshape(-1, 4), np.asarray(box, float)
    rows = np.flatnonzero(covered_share(box[None], corners)[0] > 0.999)
    distances = np.abs((corners[rows] - box).reshape(-1, 2, 2).sum(1)).sum(1)
    areas = (corners[rows, 2:] - corners[rows, :2]).prod(1)
    return among[rows[np.lexsort((distances, areas))[0]]] if len(rows) else None


def is_cut(boxes: np.ndarray, window: Window, width: int, height: int) -> np.ndarray:
    """Which of (N, 4) boxes reach a side of their tile that is no side of the image."""
    is_seam = np.array(window) != (0, 0, width, height)
    margin = _EDGE * max(window[2] - window[0], window[3] - window[1])
    return (((boxes - window) * (1, 1, -1, -1) <= margin) & is_seam).any(1)


class TileMerger:
    """The predictions for a whole image, to which those of its tiles are added one by one."""

    def __init__(self, whole: Predictions, width: int, height: int) -> None:
        self._size, self._numbers = (width, height), itertools.count()
        self._all = self._numbered(whole)

    def _numbered(self, predictions: Predictions) -> Predictions:
        return replace(predictions, extras={"source": np.full(len(predictions.scores), next(self._numbers))})

    def add(self, window: Window, predictions: Predictions) -> None:
        """A box that a seam cuts is left out: a neighbouring or a larger tile has its object whole."""
        moved = replace(self._numbered(predictions), boxes=predictions.boxes + window[:2] * 2)
        self._all = self._all.joined(moved.take(~is_cut(moved.boxes, window, *self._size)), best_first=True)

    def merged(self, chooses_one: bool = False) -> Predictions:
        """For a model that chooses one object, each phrase keeps only the tile that has its best box."""
        sources = self._all.extras["source"]
        is_kept = np.ones(len(sources), bool)
        for rows in rows_of_phrases(self._all) if chooses_one else ():
            is_kept[rows] = sources[rows] == sources[rows[0]]
        return nms_across(replace(self._all, extras={}).take(is_kept), sources[is_kept], _SAME_OBJECT_IOU)
