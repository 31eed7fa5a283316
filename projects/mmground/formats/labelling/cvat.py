"""CVAT's XML for images."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.labelling.common import ImageFinder, LabelledImage, Shape, bounds, entries, spellings, turned
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import xml_document


def subsets(root: Element) -> list[str]:
    return list(dict.fromkeys(item.get("subset", "").lower() for item in root.findall("image") if item.get("subset")))


def read(source: Source) -> Iterator[Entry]:
    root, home = xml_document(source.path), source.path.parent
    if root.find("track") is not None:
        raise GroundingError(f'{source.path}: this is "CVAT for video", which is not read; export "CVAT for images"')
    find = ImageFinder(source, home / (root.findtext("meta/image_folder") or "images"), home / "images", home)
    items = root.findall("image")
    if source.split is not None:
        items = [item for item in items if item.get("subset", "").lower() in spellings(source.split)]
        if not items:
            raise GroundingError(
                f"{source.path}: there is no subset {source.split!r}; it has {', '.join(subsets(root)) or 'none'}"
            )
    images = []
    for item in items:
        name = fields.as_text(item.get("name"), f"{source.path}: the name of an <image>")
        where, full_name = f"{source.path}, image {name!r}", f"{item.get('subset', '')}/{name}".removeprefix("/")
        with fields.located(where):
            size = fields.as_size(item.get("width"), "width"), fields.as_size(item.get("height"), "height")
            images.append(LabelledImage(where, full_name, find(full_name, name), size, list(map(_shape, item))))
    labels = [label for label in root.findall("meta//labels/label") if label.findtext("type") not in ("tag", "points")]
    return entries(source, images, list(dict.fromkeys((label.findtext("name") or "").strip() for label in labels)))


def _shape(item: Element) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [fields.as_number(item.get(key), f"{key} of a <{item.tag}>") for key in keys]

    name = fields.as_text(item.get("label"), f"the label of a <{item.tag}>").strip()
    if item.tag in ("polygon", "polyline"):
        return Shape(
            name, bounds([point.split(",") for point in item.get("points", "").split(";")], "points"), item.tag
        )
    if item.tag == "box":
        box = numbers("xtl", "ytl", "xbr", "ybr")
    elif item.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        box = [x - across, y - down, x + across, y + down]
    elif item.tag == "mask":
        box = fields.as_box(numbers("left", "top", "width", "height"), "a <mask>", xywh=True)
    else:
        return Shape(name, None, item.tag)
    degrees = fields.as_number(item.get("rotation", 0), "rotation")
    return Shape(name, turned(box, degrees), f"rotated {item.tag}") if degrees else Shape(name, box, item.tag)
