"""Example boxes that are marked on the page, by clicks on their opposite corners."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import ImageDraw

from mmground.errors import GroundingError
from mmground.formats.class_data import Examples
from mmground.formats.class_lists import class_caption
from mmground.formats.records import make_record
from mmground.utils.images import image_size, read_rgb
from mmground.visualization.crops import crop
from mmground.visualization.panels import PALETTE, scaled

NAME = "example"  # a word that finds nothing by itself
_LONGEST, _THUMBNAIL = 1024, 128  # sides of the picture that is clicked, and of an example's

Point = tuple[float, float]  # in the photograph's pixels


@dataclass(frozen=True)
class Mark:
    """One example: a photograph, and an xyxy box in its pixels. It stays in use in other photographs."""

    path: str
    box: tuple[float, ...]
    thumbnail: bytes = field(repr=False)  # a PNG file


def clicked(path: str, corner: Point | None, x: float, y: float) -> Mark | Point:
    """The example that a click on `marked_picture` completes, or else the click as a first corner."""
    scale = _scale(path)
    point = x / scale, y / scale
    if corner is None or not np.ptp([corner, point], axis=0).all():
        return point
    box = np.sort([corner, point], 0).ravel().tolist()
    part = crop(read_rgb(path), box)
    scaled(part, _THUMBNAIL / max(part.shape[:2])).save(thumbnail := io.BytesIO(), "PNG")
    return Mark(path, tuple(box), thumbnail.getvalue())


def to_examples(marks: Sequence[Mark]) -> Examples:
    """The marks as labels of the one class `NAME`, with a record for each photograph."""
    records = []
    for number, path in enumerate(dict.fromkeys(mark.path for mark in marks)):
        boxes = [list(mark.box) for mark in marks if mark.path == path]
        records.append(make_record(number, path, image_size(path), *class_caption([NAME]), [boxes]))
    return Examples((NAME,), [{**record, "labelled": {NAME}} for record in records], [])


def marked_picture(path: str | None, marks: Sequence[Mark], corner: Point | None) -> np.ndarray | None:
    """A photograph with its examples and the first corner of another; None where it cannot be read."""
    try:
        image = scaled(read_rgb(path or ""), scale := _scale(path or ""))
    except GroundingError:
        return None
    draw = ImageDraw.Draw(image)
    if corner is not None:
        draw.ellipse([side * scale + radius for radius in (-9, 9) for side in corner], PALETTE[0], "white", 2)
    for mark in marks:
        if mark.path == path:
            draw.rectangle([side * scale for side in mark.box], outline=PALETTE[0], width=5)
    return np.array(image)


def _scale(path: str) -> float:
    return _LONGEST / max(image_size(path))
