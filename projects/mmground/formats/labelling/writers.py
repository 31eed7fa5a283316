"""Writing labelled images for a labelling tool or a trainer, one image in memory at a time."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

import yaml
from PIL import Image

from mmground.files import atomic_path
from mmground.formats.class_lists import class_caption
from mmground.formats.labelling.common import LabelledImage
from mmground.formats.text_files import write_json_lines
from mmground.images import read_rgb


@dataclass
class Labels:
    """What to write. `images()` may be called again; an image's id is its path from `image_folder`."""

    images: Callable[[], Iterable[LabelledImage]]
    classes: Sequence[str]
    image_folder: Path
    model: str


def _way(labels: Labels, out: Path) -> str:
    return Path(os.path.relpath(labels.image_folder.resolve(), out.parent.resolve())).as_posix()


def _write(out: Path, *parts: Iterable[str]) -> None:
    with atomic_path(out) as path, path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for part in parts:
            file.writelines([part] if isinstance(part, str) else part)


def _json_list(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    yield from ((",\n" if number else "\n") + json.dumps(item) for number, item in enumerate(items))
    yield "\n]"


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)


def write_coco(labels: Labels, out: Path) -> None:
    ids = {name: number for number, name in enumerate(labels.classes, 1)}

    def annotations() -> Iterator[dict[str, Any]]:
        shapes: Any = ((row, shape) for row, image in enumerate(labels.images(), 1) for shape in image.shapes)
        for number, (image_id, shape) in enumerate(shapes, 1):
            x, y, right, bottom = shape.box
            width, height = round(right - x, 2), round(bottom - y, 2)
            own = {"id": number, "image_id": image_id, "category_id": ids[shape.name], "bbox": [x, y, width, height]}
            yield {**own, "area": round(width * height, 2), "iscrowd": 0, "segmentation": [], "score": shape.score}

    info = {"description": f"Model-labelled by {labels.model}", "image_folder": _way(labels, out)}
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    images = (
        {"id": row, "file_name": image.id, "width": image.size[0], "height": image.size[1]}
        for row, image in enumerate(labels.images(), 1)
    )
    head = json.dumps({"info": info, "licenses": [], "categories": categories})[:-1]
    _write(out, head, ',\n"images": ', _json_list(images), ',\n"annotations": ', _json_list(annotations()), "}\n")


def write_jsonl(labels: Labels, out: Path) -> None:
    text, spans = class_caption(labels.classes)

    def line(image: LabelledImage) -> dict[str, Any]:
        phrases: Any = {
            name: {"text": name, "spans": own, "boxes": [], "scores": []}
            for name, own in zip(labels.classes, spans, strict=True)
        }
        for shape in image.shapes:
            phrases[shape.name]["boxes"].append(shape.box)
            phrases[shape.name]["scores"].append(shape.score)
        path = Path(os.path.normpath(f"{_way(labels, out)}/{image.id}")).as_posix()
        own = {"id": image.id, "image": path, "width": image.size[0], "height": image.size[1]}
        return {**own, "text": text, "class_list": True, "phrases": list(phrases.values())}

    write_json_lines(out, map(line, labels.images()))


def write_label_studio(labels: Labels, out: Path) -> None:
    """The tasks, and beside them the labelling interface that they need."""

    def task(number: int, image: Any) -> dict[str, Any]:
        width, height = image.size
        regions: list[dict[str, Any]] = []
        for shape in image.shapes:
            x, y, right, bottom = (100 * side / size for side, size in zip(shape.box, image.size * 2, strict=True))
            value = {
                "x": x,
                "y": y,
                "width": right - x,
                "height": bottom - y,
                "rotation": 0,
                "rectanglelabels": [shape.name],
            }
            own = {
                "id": f"{number}_{len(regions)}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
            }
            sizes = {"original_width": width, "original_height": height, "image_rotation": 0}
            regions.append({**own, **sizes, "value": value, "score": shape.score})
        score = min((shape.score for shape in image.shapes), default=0.0)  # sorting by it shows the doubtful first
        meta = {"image_folder": _way(labels, out), **({} if number else {"classes": list(labels.classes)})}
        data = {"image": f"/data/local-files/?d={quote(os.fsencode(image.id))}"}
        return {
            "data": data,
            "meta": meta,
            "predictions": [{"model_version": labels.model, "score": score, "result": regions}],
        }

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    group = SubElement(view, "RectangleLabels", name="label", toName="image")
    group.extend(Element("Label", value=name) for name in labels.classes)
    _write(out.with_suffix(".config.xml"), tostring(view, "unicode"), "\n")
    _write(out, _json_list(task(*item) for item in enumerate(labels.images())), "\n")


def write_cvat(labels: Labels, out: Path) -> None:
    def element(number: int, image: LabelledImage) -> str:
        item = Element("image", id=str(number), name=str(image.id), width=str(image.size[0]), height=str(image.size[1]))
        for shape in image.shapes:
            sides = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, shape.box or ()), strict=True))
            SubElement(item, "box", sides, label=shape.name, occluded="0", source="auto", z_order="0")
        return tostring(item, "unicode") + "\n"

    meta = Element("meta")
    SubElement(meta, "image_folder").text = _way(labels, out)
    group = SubElement(SubElement(meta, "task"), "labels")
    for name in labels.classes:
        SubElement(SubElement(group, "label"), "name").text = name
    head = (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{tostring(meta, "unicode")}\n'
    )
    _write(out, head, (element(*item) for item in enumerate(labels.images())), "</annotations>\n")


def _copied(labels: Labels, folder: Path) -> Iterator[tuple[Path, LabelledImage]]:
    """Copy each image into one flat folder, under a stem that no other has. Other tools get JPEG or PNG."""
    taken: set[str] = set()
    for image in labels.images():
        name = Path(*(part for part in Path(str(image.id)).parts if part != ".."))
        stem = "__".join(name.with_suffix("").parts)
        while stem.lower() in taken:
            stem += name.suffix.replace(".", "_")
        taken.add(stem.lower())
        is_common = name.suffix.lower() in (".jpg", ".jpeg", ".png")
        with atomic_path(target := folder / (stem + (name.suffix.lower() if is_common else ".png"))) as path:
            if is_common:
                shutil.copyfile(image.path, path)
            else:
                Image.fromarray(read_rgb(image.path)).save(path)
        yield target, image


def write_yolo(labels: Labels, out: Path) -> None:
    ids = {name: number for number, name in enumerate(labels.classes)}

    def line(shape: Any, size: Any) -> str:
        x, y, right, bottom = (side / length for side, length in zip(shape.box, size * 2, strict=True))
        return f"{ids[shape.name]} {(x + right) / 2:.7f} {(y + bottom) / 2:.7f} {right - x:.7f} {bottom - y:.7f}\n"

    for copy, image in _copied(labels, out / "images"):
        _write(out / "labels" / f"{copy.stem}.txt", (line(shape, image.size) for shape in image.shapes))
    settings = {"train": "images", "val": "images", "nc": len(ids), "names": dict(enumerate(ids))}
    _write(out / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def write_voc(labels: Labels, out: Path) -> None:
    for copy, image in _copied(labels, out / "JPEGImages"):
        _add(root := Element("annotation"), filename=copy.name)
        _add(SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
        for shape in image.shapes:
            _add(item := SubElement(root, "object"), name=shape.name, difficult=0)
            sides = map(round, shape.box or ())  # most readers take whole numbers only
            _add(SubElement(item, "bndbox"), **dict(zip(("xmin", "ymin", "xmax", "ymax"), sides, strict=True)))
        _write(out / "Annotations" / f"{copy.stem}.xml", tostring(root, "unicode"), "\n")
    _write(out / "classes.txt", (f"{name}\n" for name in labels.classes))


WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "voc": write_voc,
    "label-studio": write_label_studio,
    "cvat": write_cvat,
    "jsonl": write_jsonl,
}
FOLDER_FORMATS = ("yolo", "voc")
