"""COCO instances as grounding: one sample an image, whose caption is every class name."""

import os
from collections.abc import Iterator
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields
from mmground.formats.class_lists import class_caption
from mmground.formats.records import Entry, Source, check_counts, instance, make_record


def read(source: Source, document: coco_json.Document) -> Iterator[Entry]:
    """Labels follow the order of `categories`, as in mmdet's `CocoMetric`. Crowds get `ignore_flag`."""
    with fields.located(f"{source.path}, categories"):
        if not document.categories:
            raise GroundingError('the file has neither "categories" nor a "caption" for each image')
        categories = _without_parent(document)
        source.classes = tuple(fields.as_text(fields.required(c, "name"), '"name"') for c in categories)
        label_of = {fields.id_key(fields.required(c, "id")): label for label, c in enumerate(categories)}
        if len(label_of) < len(source.classes):
            raise GroundingError("two categories have the same id")
        text, phrases = class_caption(source.classes)
        fields.as_caption(text, "the caption of class names")
    folder = _image_folder(source, document)
    for where, img_id, image, annotations in document.annotated_images():
        with fields.located(f"{where} (sample {img_id!r})"):
            path = os.path.join(folder, coco_json.file_name(image))
            record = make_record(img_id, path, coco_json.image_size(image), text, phrases, [])
            for annotation in annotations:
                if (label := label_of.get(fields.id_key(annotation.category_id))) is None:
                    raise GroundingError(
                        f"annotation {annotation.id!r} has the unknown category {annotation.category_id!r}"
                    )
                record["instances"].append(instance(annotation.box(), label, annotation.is_crowd()))
            check_counts(record)
        yield Entry(where, record)


def _without_parent(document: coco_json.Document) -> list[Any]:
    """The categories, less Roboflow's first: it has no boxes, and the others name it as their supercategory."""
    first, *others = (fields.as_object(category, "a category") for category in document.categories)
    is_parent = first.get("supercategory") == "none" and any(
        c.get("supercategory") == first.get("name") for c in others
    )
    used = {fields.id_key(annotation.category_id) for annotation in document.annotations}
    return others if is_parent and fields.id_key(first.get("id")) not in used else document.categories


def _image_folder(source: Source, document: coco_json.Document) -> str:
    """The layouts of COCO, CVAT, Roboflow and `mmground label`. One that holds the first image comes first."""
    home, part = source.path.parent, source.path.stem.rpartition("_")[2]
    places = [home / part, home.parent / part, home / "images"]
    others = [home / document.image_folder, home, home.parent / "images" / part, home.parent / "images"]
    first = document.images[0] if document.images else None
    name = str(first.get("file_name")) if isinstance(first, dict) else ""
    holding = [place for place in (others[0], *places, *others) if os.path.isfile(place / name)]
    return source.image_folder(*holding, *places)
