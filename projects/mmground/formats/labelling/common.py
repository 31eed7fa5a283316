"""From images with named shapes to records."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmground.errors import counted
from mmground.formats import fields
from mmground.formats.class_lists import check_names, class_caption
from mmground.formats.records import Entry, Source, hull, make_record
from mmground.utils.files import text_to_os
from mmground.utils.images import IMAGE_SUFFIXES

BOX = "box"


class Shape(NamedTuple):
    """An annotation as a labelling tool stores it."""

    name: str
    box: list[float] | None  # xyxy; None for what has no extent, such as a point or a tag
    kind: str = BOX


@dataclass
class LabelledImage:
    where: str  # its place in the annotations, for messages
    id: int | str
    path: str
    size: tuple[int | None, int | None]
    shapes: list[Shape]
    also_in: str = ""  # a split that must not have this image, and does


def bounds(points: Any, name: str) -> list[float]:
    """The box around (x, y) points."""
    pairs = [
        [fields.as_number(value, name) for value in fields.as_list(point, name)]
        for point in fields.as_list(points, name)
    ]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise fields.wrong(name, "a list of x, y pairs", points)
    return hull([pair * 2 for pair in pairs])


def turned(box: Sequence[float], degrees: float, pivot: Sequence[float] | None = None) -> list[float]:
    """The bounds of a box that is turned clockwise about a point, by default its centre."""
    x0, y0 = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x - x0, y - y0) for x in box[::2] for y in box[1::2]]
    sides = hull([[x0 + x * cos - y * sin, y0 + x * sin + y * cos] * 2 for x, y in corners])
    return [round(side, 9) for side in sides]  # the cosine of a quarter turn is not quite 0


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The files under a folder with those suffixes, by name, through links and without hidden ones."""
    found, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:  # a link to a folder that was walked, such as its own parent
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(root, name) for name in names if name.lower().endswith(suffixes) and not name.startswith(".")]
    return sorted(found)


class ImageFinder:
    """Looks for images in the folder that was given, or else in a format's usual places.

    `is_stated` says that the file names the first place. If that exists, an image that it lacks counts as missing.
    """

    def __init__(self, source: Source, *places: Path, is_stated: bool = False) -> None:
        places = tuple(Path(text_to_os(str(place))) for place in places)
        self.source, self.found_any = source, is_stated and places[0].is_dir()
        self.places = [Path(source.image_folder())] if source.images is not None else [*filter(Path.is_dir, places)]

    def __call__(self, *names: str | None) -> str:
        """The first of the names that exists, as it is or with an image's suffix."""
        given = [text_to_os(name).replace("\\", "/") for name in names if name]
        for name in dict.fromkeys([*given, *map(os.path.basename, given)]):
            for place in self.places:
                for suffix in ("", *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)):
                    if os.path.isfile(path := os.path.normpath(place / (name + suffix))):
                        self.found_any = self.source.has_image_folder = True
                        return path
        self.source.has_image_folder = self.found_any or self.source.images is not None
        return os.path.join(self.places[0] if self.places else "", given[-1])


def entries(source: Source, images: Iterable[LabelledImage], declared: Sequence[str] = ()) -> Iterator[Entry]:
    """The classes are the declared ones, then any others by name."""
    images = list(images)
    shapes = [shape for image in images for shape in image.shapes]
    source.classes = (*declared, *sorted({shape.name for shape in shapes if shape.box} - set(declared)))
    with fields.located(f"{source.path}, the classes"):
        check_names(source.classes)
    for (kind, has_box), count in Counter((s.kind, bool(s.box)) for s in shapes if s.kind != BOX).items():
        amount = counted(count, f"shape of the kind {kind!r} is", f"shapes of the kind {kind!r} are")
        fate = f"read as {'its' if count == 1 else 'their'} bounds" if has_box else "left out for having no extent"
        source.notes.append(f"{source.path}: {amount} {fate}")
    text, phrases = class_caption(source.classes)
    for image in images:
        boxes: dict[str, list[list[float]]] = {name: [] for name in source.classes}
        for shape in image.shapes:
            if shape.box:
                boxes[shape.name].append(shape.box)
        with fields.located(image.where):
            record = make_record(image.id, image.path, image.size, text, phrases, list(boxes.values()))
        shared = [("shared_image", f"{image.path} is also in the split {image.also_in}")] if image.also_in else []
        yield Entry(image.where, record, doubts=shared)
