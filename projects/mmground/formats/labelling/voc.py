"""Pascal VOC: an XML file for each image, in the data set's own layout or in any folder."""

import math
import re
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.class_files import names_in
from mmground.formats.labelling.common import ImageFinder, LabelledImage, Shape, bounds, entries, files_in, turned
from mmground.formats.labelling.splits import EVERY_SPLIT, by_folder, chosen
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import text_lines, xml_document
from mmground.utils.files import os_to_text


def read(source: Source) -> Iterator[Entry]:
    """Coordinates are used as written, and a box marked `difficult` is an ordinary one."""
    root = source.path if source.path.is_dir() else source.path.parent
    folder = root / "Annotations" if (root / "Annotations").is_dir() else root
    places = [home / name for home in (root, root.parent) for name in ("JPEGImages", "images")]
    find = ImageFinder(source, *places[:2], folder, *places[2:], root.parent)
    files = files_in(folder, ".xml") if source.path.is_dir() else [source.path]
    paths = {os_to_text(path.relative_to(folder).as_posix()[:-4]): path for path in files}
    images = {name: _image(path, name, find) for name, path in paths.items()}
    declared = next((names_in(path) for name in ("classes.txt", "labels.txt") if (path := root / name).is_file()), [])
    # All splits share one list of classes, so that a label means the same in each.
    declared += sorted({shape.name for image in images.values() for shape in image.shapes} - set(declared))
    lists = [path for path in sorted(root.glob("ImageSets/Main/[!._]*.txt")) if "_" not in path.stem]
    splits = {path.stem.lower(): listed for path in lists if (listed := _listed(path, images))}
    if source.split == EVERY_SPLIT or (len(splits) == 1 and source.split is None):
        splits = {}
    splits = splits or by_folder(images) or {"": list(images)}
    names = chosen(source, splits, lambda name: images[name].path if name in images else name)
    if (lost := next((name for name in names if name not in images), None)) is not None:
        cause = f"image {lost!r} is listed in ImageSets/Main, but {folder / lost}.xml does not exist"
        raise GroundingError(f"{root}: {cause}")
    return entries(source, (replace(images[name], also_in=other) for name, other in names.items()), declared)


def _listed(path: Path, known: Container[str]) -> list[str]:
    """A line is an image's name, with or without its suffix."""
    return [line if line in known else re.sub(r"\.[A-Za-z]{3,4}$", "", line) for _, line in text_lines(path)]


def _image(path: Path, name: str, find: ImageFinder) -> LabelledImage:
    root = xml_document(path)
    with fields.located(str(path)):
        if root.tag != "annotation":
            raise GroundingError(f"a Pascal VOC file starts with <annotation>, not <{root.tag}>")
        sides = [(root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
        width, height = (None if side in ("", "0") else fields.as_size(side, "<size>") for side in sides)
        shapes = [_shape(item, f"object {number}") for number, item in enumerate(root.iter("object"), 1)]
        if not shapes and root.find(".//bndbox") is not None:
            raise GroundingError("a <bndbox> stands outside any <object>")
    # Files are often renamed after labelling, so the file's own name counts before the one inside it.
    image = find(name, (root.findtext("filename") or "").strip())
    return LabelledImage(str(path), name, image, (width, height), shapes)


def _shape(item: Element, place: str) -> Shape:
    def numbers(parent: str, *tags: str) -> list[float]:
        return [fields.as_number(item.findtext(f"{parent}/{tag}"), f"<{tag}> of {place}") for tag in tags]

    name = fields.as_text(item.findtext("name"), f"<name> of {place}").strip()
    if item.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return Shape(name, turned(box, math.degrees(angle)), "rotated box")
    if item.find("bndbox") is None and (polygon := item.find("polygon")) is not None:
        values = [leaf.text for leaf in polygon.iter() if leaf.tag[0] in "xy"]
        points = list(zip(values[::2], values[1::2], strict=False))
        return Shape(name, bounds(points, f"<polygon> of {place}"), "polygon")
    box = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    rotations = [each.findtext("value") for each in item.iter("attribute") if each.findtext("name") == "rotation"]
    degrees = fields.as_number(rotations[0], f"the rotation of {place}") if rotations else 0  # as CVAT writes it
    return Shape(name, turned(box, degrees), "rotated box") if degrees else Shape(name, box)
