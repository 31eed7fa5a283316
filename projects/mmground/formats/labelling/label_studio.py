"""Label Studio's JSON: a list of tasks, in full or as "JSON-MIN"."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mmground.errors import GroundingError, counted
from mmground.formats import fields
from mmground.formats.labelling.common import BOX, ImageFinder, LabelledImage, Shape, bounds, entries, turned
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import json_document
from mmground.utils.images import IMAGE_SUFFIXES


def read(source: Source) -> Iterator[Entry]:
    """No address is fetched: an image is looked for by its name, among the files."""
    home, images = source.path.parent, []
    declared: list[str] = []
    finders: dict[str, ImageFinder] = {}
    unlabelled = several = 0
    for where, name, task, annotations in _tasks(source):
        with fields.located(where):
            meta = task["meta"] if isinstance(task.get("meta"), dict) else {}  # `mmground label` leaves notes there
            names = () if declared else fields.as_list(meta.get("classes", []), "classes")
            declared += [fields.as_name(item, "a class") for item in names]
            unlabelled, several = unlabelled + (not annotations), several + (len(annotations) > 1)
            if not annotations:
                continue
            if (folder := str(meta.get("image_folder", "images"))) not in finders:
                places = home / folder, home / "images", home
                finders[folder] = ImageFinder(source, *places, is_stated="image_folder" in meta)
            best = max(reversed(annotations), key=_priority)
            given = fields.as_list(best.get("result") or [], '"result"')
            results = [fields.as_object(item, "a result") for item in given]
            sizes = [size for item in results if None not in (size := _size(item))]
            path = finders[folder](*_names(name, meta))
            shapes = [shape for item in results for shape in _shapes(item)]
            images.append(LabelledImage(where, name, path, next(iter(sizes), (None, None)), shapes))
    left_out = f"{source.path}: left out {counted(unlabelled, 'task')} that nobody annotated"
    if not images:
        raise GroundingError(f"{left_out}, and there is no other; submit them in Label Studio, and export them as JSON")
    if unlabelled:
        source.notes.append(left_out)
    if several:
        tasks = counted(several, "task has", "tasks have")
        source.notes.append(f"{source.path}: {tasks} several annotations; the latest is read")
    return entries(source, images, declared)


def _priority(annotation: Any) -> tuple[bool, str]:
    """One that is marked as ground truth wins, and else the latest."""
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _names(name: str, meta: Any) -> list[str]:
    """What an image may be called in its folder. An address starts at the document root, and an upload has a prefix."""
    stated = [meta["image"]] if isinstance(meta.get("image"), str) else []
    return [*stated, name, name.partition("/")[2], re.sub(r"^[0-9a-f]{8}-", "", Path(name).name)]


def _tasks(source: Source) -> list[tuple[str, str, Any, list[Any]]]:
    """Each task's place, image, content and annotations. JSON-MIN has an entry for each annotation of a task."""
    tasks: dict[tuple[str, str], tuple[str, str, Any, list[Any]]] = {}
    for position, item in enumerate(json_document(source.path)):
        with fields.located(where := f"{source.path}, task {position}"):
            task = fields.as_object(item, "a task")
            name = _image_name(task)
            tasks.setdefault((str(task.get("id")), name), (where, name, task, []))[3].extend(_annotations(task))
    return list(tasks.values())


def _image_name(task: Any) -> str:
    data = fields.as_object(task.get("data", task), '"data"')
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str):
            address = urlsplit(value)
            name = parse_qs(address.query).get("d", [unquote(address.path)])[0]
            if name.lower().endswith(IMAGE_SUFFIXES):
                return name
    raise GroundingError('"data" names no image file')


def _annotations(task: Any) -> list[Any]:
    """What people submitted. A model's pre-annotations, drafts and skipped tasks are not ground truth."""
    if "data" in task:
        given = fields.as_list(task.get("annotations") or task.get("completions") or [], '"annotations"')
        return [item for item in given if isinstance(item, dict) and not item.get("was_cancelled")]
    regions = [item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    is_submitted = (regions or task.get("annotation_id")) and not task.get("was_cancelled")
    return [{**task, "result": [{**item, "value": item} for item in regions]}] if is_submitted else []


def _size(item: Any) -> tuple[int | None, int | None]:
    width, height = (fields.as_size(item.get(f"original_{side}"), f'"original_{side}"') for side in ("width", "height"))
    return width, height


def _shapes(item: Any) -> list[Shape]:
    value = fields.as_object(item.get("value") or {}, '"value"')
    key = next((key for key in value if key.endswith("labels")), None)
    if key is None:
        kind = str(item.get("type"))
        return [] if kind in ("rectangle", "polygon", "ellipse") else [Shape("", None, kind)]
    names, kind, box = fields.as_list(value[key], f'"{key}"'), key.removesuffix("labels") or "region", None
    width, height = _size(item)
    if "rle" in value:
        raise GroundingError("brush masks are not read; label with rectangles or polygons, or export COCO")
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
    return [Shape(fields.as_name(name, "a label"), box, kind) for name in names]
