"""COCO instances as grounding: one sample an image, whose caption is every class name."""

import os
from collections.abc import Iterator

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields
from mmground.formats.records import Entry, Source, check_counts, instance, make_record

SEPARATOR = ". "


def class_caption(names: tuple[str, ...]) -> tuple[str, list[list[list[int]]]]:
    """The caption of class names, and the phrase of each."""
    phrases, start = [], 0
    for name in names:
        phrases.append([[start, start + len(name)]])
        start += len(name) + len(SEPARATOR)
    return SEPARATOR.join(names), phrases


def read(source: Source, document: coco_json.Document) -> Iterator[Entry]:
    """Labels follow the order of `categories`, as in mmdet's `CocoMetric`. Crowds get `ignore_flag`."""
    with fields.located(f"{source.path}, categories"):
        if not document.categories:
            raise GroundingError('the file has neither "categories" nor a "caption" for each image')
        source.classes = tuple(fields.as_text(fields.required(c, "name"), '"name"') for c in document.categories)
        label_of = {fields.id_key(fields.required(c, "id")): label for label, c in enumerate(document.categories)}
        if len(label_of) < len(source.classes):
            raise GroundingError("two categories have the same id")
        text, phrases = class_caption(source.classes)
        fields.as_caption(text, "the caption of class names")
    home, part = source.path.parent, source.path.stem.rpartition("_")[2]
    folder = source.image_folder(home / part, home.parent / part, home / "images")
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
