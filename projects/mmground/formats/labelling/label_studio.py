"""Label Studio's JSON: a list of tasks, in full or as "JSON-MIN"."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.labelling.common import BOX, ImageFinder, LabelledImage, Shape, bounds, entries, turned
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import json_document
from mmground.images import IMAGE_SUFFIXES

_SAID = {
    "predictions": "tasks have no annotation, so their pre-annotations are read",
    "": "tasks have not been labelled, and are left out",
    "several": "tasks have several annotations; the last one is read",
}


def read(source: Source) -> Iterator[Entry]:
    """No address is fetched: an image is looked for by its name, among the files."""
    home, images = source.path.parent, []
    declared: list[str] = []
    counts: Counter[str] = Counter()
    finders: dict[str, ImageFinder] = {}
    for position, task in enumerate(json_document(source.path)):
        where = f"{source.path}, task {position}"
        with fields.located(where):
            task = fields.as_object(task, "a task")
            meta = task["meta"] if isinstance(task.get("meta"), dict) else {}  # `mmground label` leaves notes there
            declared = declared or [
                fields.as_text(name, "a class") for name in fields.as_list(meta.get("classes", []), "classes")
            ]
            folder = str(meta.get("image_folder", "images"))
            find = finders.setdefault(folder, ImageFinder(source, home / folder, home / "images", home))
            name, (origin, results) = _image_name(task), _results(task)
            counts[origin] += 1
            if origin:
                sizes = [size for item in results if None not in (size := _size(item))]
                path = find(name, re.sub(r"^[0-9a-f]{8}-", "", Path(name).name))  # an upload gets such a prefix
                shapes = [shape for item in results for shape in _shapes(item)]
                images.append(LabelledImage(where, name, path, next(iter(sizes), (None, None)), shapes))
    source.notes += [f"{source.path}: {count:,} {_SAID[kind]}" for kind, count in counts.items() if kind in _SAID]
    return entries(source, images, declared)


def _image_name(task: Any) -> str:
    data = fields.as_object(task.get("data", task), '"data"')
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str):
            address = urlsplit(value)
            name = parse_qs(address.query).get("d", [unquote(address.path)])[0]
            if name.lower().endswith(IMAGE_SUFFIXES):
                return name
    raise GroundingError('"data" names no image file')


def _results(task: Any) -> tuple[str, list[Any]]:
    """Where the task's regions come from, and the regions."""
    if "data" not in task:
        regions = [
            item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)
        ]
        return "annotations" * bool(regions or task.get("annotation_id")), [{**item, "value": item} for item in regions]
    for key in ("annotations", "completions", "predictions"):
        given = [item for item in fields.as_list(task.get(key) or [], f'"{key}"') if isinstance(item, dict)]
        if kept := [item for item in given if not item.get("was_cancelled")]:
            results = [
                fields.as_object(item, "a result") for item in fields.as_list(kept[-1].get("result") or [], '"result"')
            ]
            return "several" if len(kept) > 1 and key != "predictions" else key, results
        if given:  # skipped by whoever labelled it
            break
    return "", []


def _size(item: Any) -> tuple[int | None, int | None]:
    width, height = (fields.as_size(item.get(f"original_{side}"), f'"original_{side}"') for side in ("width", "height"))
    return width, height


def _shapes(item: Any) -> list[Shape]:
    value = fields.as_object(item.get("value") or {}, '"value"')
    key = next((key for key in value if key.endswith("labels")), None)
    if key is None:
        return (
            [] if item.get("type") in ("rectangle", "polygon", "ellipse") else [Shape("", None, str(item.get("type")))]
        )
    names, kind, box = fields.as_list(value[key], f'"{key}"'), key.removesuffix("labels") or "region", None
    width, height = _size(item)
    if "points" in value or "width" in value or "radiusX" in value:
        if width is None or height is None:
            raise GroundingError('a region needs "original_width" and "original_height", since it is given in percent')
        scale, degrees = (width / 100, height / 100), fields.as_number(value.get("rotation") or 0, '"rotation"')
        if "points" in value:
            box = [side * factor for side, factor in zip(bounds(value["points"], '"points"'), scale * 2, strict=True)]
        elif "height" in value or "radiusX" in value:
            keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in value else ("x", "y", "width", "height")
            x, y, across, down = (
                fields.as_number(value.get(k), f'"{k}"') * s for k, s in zip(keys, scale * 2, strict=True)
            )
            start = (x - across, y - down) if "radiusX" in value else (x, y)
            box = turned([*start, x + across, y + down], degrees, (x, y))
            kind = "ellipse" if "radiusX" in value else "rotated box" if degrees else BOX
    return [Shape(fields.as_text(name, "a label").strip(), box, kind) for name in names]
