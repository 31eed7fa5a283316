"""LabelMe: a JSON file for each image."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmground.formats import fields
from mmground.formats.labelling.common import BOX, ImageFinder, LabelledImage, Shape, bounds, entries, files_in
from mmground.formats.labelling.splits import by_folder, chosen
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import json_document
from mmground.utils.files import os_to_text


def read(source: Source) -> Iterator[Entry]:
    root = source.path if source.path.is_dir() else source.path.parent
    find, images = ImageFinder(source, root, root / "images", root.parent / "images", root.parent), {}
    for path in files_in(root, ".json") if source.path.is_dir() else [source.path]:
        content, name = json_document(path), path.relative_to(root)
        with fields.located(str(path)):
            shapes = fields.as_list(fields.required(content, "shapes"), '"shapes"')
            image = (name.parent / fields.as_text(fields.required(content, "imagePath"), '"imagePath"')).as_posix()
            width, height = (fields.as_size(content.get(key), f'"{key}"') for key in ("imageWidth", "imageHeight"))
            stem = os_to_text(name.with_suffix("").as_posix())
            images[stem] = LabelledImage(str(path), stem, find(image, stem), (width, height), list(map(_shape, shapes)))
    names = chosen(source, by_folder(images) or {"": list(images)}, lambda name: images[name].path)
    return entries(source, (replace(images[name], also_in=other) for name, other in names.items()))


def _shape(item: Any) -> Shape:
    name = fields.as_name(fields.required(item, "label"), '"label"')
    kind, box = str(item.get("shape_type") or "polygon"), bounds(fields.required(item, "points"), '"points"')
    if kind == "circle":  # its centre, then a point on its edge
        (x, y, _, _), radius = bounds(item["points"][:1], '"points"'), math.hypot(box[2] - box[0], box[3] - box[1])
        box = [x - radius, y - radius, x + radius, y + radius]
    return Shape(name, None if kind in ("point", "points") else box, BOX if kind == "rectangle" else kind)
