"""The frame that COCO, MDETR and the refer toolkit share: a JSON document of images and annotations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmground.errors import GroundingError
from mmground.formats import fields, records
from mmground.formats.rle import Rle
from mmground.formats.segmentation import as_rle
from mmground.formats.text_files import json_document


class Annotation(NamedTuple):
    """The fields that are used, unchecked. Dropping the others while parsing is what lets large files fit."""

    id: Any
    image_id: Any
    bbox: Any
    category_id: Any
    iscrowd: Any
    tokens_positive: Any
    score: Any
    attributes: Any
    description_ids: Any
    is_outlined: bool  # it has a `segmentation`
    segmentation: Any  # only where masks were asked for

    def box(self) -> list[float]:
        return fields.as_box(self.bbox, f'"bbox" of annotation {self.id!r}', xywh=True)

    def mask(self, size: tuple[int | None, int | None]) -> Rle | None:
        with fields.located(f"annotation {self.id!r}"):
            return as_rle(self.segmentation, *size)

    def is_crowd(self) -> bool:
        """CVAT, which gives each shape the attribute `occluded`, sets `iscrowd` on every mask, whatever it shows."""
        is_cvats = self.attribute("occluded") is not None
        value = self.attribute("is_crowd") or self.attribute("iscrowd") if is_cvats else self.iscrowd
        return fields.as_flag(value, f'"iscrowd" of annotation {self.id!r}')

    def instance(self, label: int) -> dict[str, Any]:
        return records.instance(self.box(), label, self.is_crowd())

    def attribute(self, name: str) -> Any:
        return self.attributes.get(name) if isinstance(self.attributes, dict) else None


@dataclass
class Document:
    path: Path
    images: list[Any]
    annotations: list[Annotation]
    categories: list[Any]
    info: dict[str, Any]
    descriptions: list[Any]  # OmniLabel's

    def is_grounding(self) -> bool:
        """Whether the boxes belong to words of a caption, as MDETR's do. A detection file may have captions too."""
        images = [image for image in self.images if isinstance(image, dict) and "caption" in image]
        has_spans = any(item.tokens_positive is not None for item in self.annotations)
        return bool(images) and (has_spans or not self.categories or "tokens_positive_eval" in images[0])

    def annotated_images(self) -> Iterator[tuple[str, int | str, dict[str, Any], list[Annotation]]]:
        """The place, id, entry and annotations of each image. The document is used up as they are given."""
        groups: dict[str, list[Annotation]] = {}
        for position, image in enumerate(self.images):
            with fields.located(f"{self.path}, images[{position}]"):
                groups[str(fields.as_id(fields.required(image, "id"), '"id"'))] = []
        for position, annotation in enumerate(self.annotations):
            if (group := groups.get(fields.id_key(annotation.image_id))) is None:
                cause = f"no image has the id {annotation.image_id!r}"
                raise GroundingError(f"{self.path}, annotations[{position}]: {cause}")
            group.append(annotation)
        self.annotations.clear()
        for position, image in enumerate(self.images):
            self.images[position] = None
            img_id = fields.as_id(image["id"], '"id"')
            yield f"{self.path}, images[{position}]", img_id, image, groups.pop(str(img_id), [])


def load(path: Path, with_masks: bool = False) -> Document:
    content = json_document(path, partial(_compact, with_masks))
    with fields.located(str(path)):
        images = list(fields.as_list(fields.required(content, "images"), '"images"'))
        annotations = list(fields.as_list(content.get("annotations", []), '"annotations"'))
        categories = list(fields.as_list(content.get("categories") or [], '"categories"'))
    descriptions = content["descriptions"] if isinstance(content.get("descriptions"), list) and not categories else []
    for position, annotation in enumerate(annotations):
        if isinstance(annotation, dict) and "bbox" in annotation and "image_id" in annotation:
            annotations[position] = _annotation(annotation, with_masks)
        elif not isinstance(annotation, Annotation):
            raise GroundingError(f'{path}, annotations[{position}]: an annotation needs "image_id" and "bbox"')
    info = content["info"] if isinstance(content.get("info"), dict) else {}
    return Document(path, images, annotations, categories, info, descriptions)


def image_size(image: dict[str, Any]) -> tuple[int | None, int | None]:
    return fields.as_size(image.get("width"), '"width"'), fields.as_size(image.get("height"), '"height"')


def file_name(image: dict[str, Any]) -> str:
    return fields.as_text(fields.required(image, "file_name"), '"file_name"').replace("\\", "/")


def _compact(with_masks: bool, value: dict[str, Any]) -> Any:
    """While parsing, an entry with a `file_name` may be an image."""
    is_annotation = "bbox" in value and "image_id" in value and "file_name" not in value
    return _annotation(value, with_masks) if is_annotation else value


def _annotation(value: dict[str, Any], with_masks: bool) -> Annotation:
    outline = value.get("segmentation")
    return Annotation._make([*map(value.get, Annotation._fields[:-2]), bool(outline), outline if with_masks else None])
