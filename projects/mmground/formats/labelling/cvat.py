"""CVAT's XML for images."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.labelling.common import ImageFinder, LabelledImage, Shape, bounds, entries, turned
from mmground.formats.labelling.splits import chosen
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import xml_document


def read(source: Source) -> Iterator[Entry]:
    root, home = xml_document(source.path), source.path.parent
    if root.find("track") is not None:
        raise GroundingError(f'{source.path}: this is "CVAT for video", which is not read; export "CVAT for images"')
    stated = root.findtext("meta/image_folder")
    find = ImageFinder(source, home / (stated or "images"), home / "images", home, is_stated=bool(stated))
    images: list[LabelledImage] = []
    subsets = defaultdict(list)
    for item in root.findall("image"):
        subsets[item.get("subset", "").lower() or "default"].append(len(images))
        name = fields.as_text(item.get("name"), f"{source.path}: the name of an <image>")
        where, full_name = f"{source.path}, image {name!r}", f"{item.get('subset', '')}/{name}".removeprefix("/")
        with fields.located(where):
            size = fields.as_size(item.get("width"), "width"), fields.as_size(item.get("height"), "height")
            images.append(LabelledImage(where, full_name, find(full_name, name), size, list(map(_shape, item))))
    rows = chosen(source, subsets, lambda row: images[row].path) if images else {}
    wanted = (replace(images[row], also_in=other) for row, other in rows.items())
    labels = [label for label in root.findall("meta//labels/label") if label.findtext("type") not in ("tag", "points")]
    return entries(source, wanted, list(dict.fromkeys((label.findtext("name") or "").strip() for label in labels)))


def _shape(item: Element) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [fields.as_number(item.get(key), f"{key} of a <{item.tag}>") for key in keys]

    name = fields.as_text(item.get("label"), f"the label of a <{item.tag}>").strip()
    if item.tag in ("polygon", "polyline"):
        points = [point.split(",") for point in item.get("points", "").split(";")]
        return Shape(name, bounds(points, "points"), item.tag)
    if item.tag == "box":
        box = numbers("xtl", "ytl", "xbr", "ybr")
    elif item.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        box = [x - across, y - down, x + across, y + down]
    elif item.tag == "mask":
        box = fields.as_box(numbers("left", "top", "width", "height"), "a <mask>", xywh=True)
    elif item.tag == "cuboid":
        corners = [f"{corner}{face}" for corner in ("tl", "tr", "bl", "br") for face in "12"]
        box = bounds([numbers(f"x{corner}", f"y{corner}") for corner in corners], "a <cuboid>")
    else:
        return Shape(name, None, item.tag)
    degrees = fields.as_number(item.get("rotation", 0), "rotation")
    return Shape(name, turned(box, degrees), f"rotated {item.tag}") if degrees else Shape(name, box, item.tag)
