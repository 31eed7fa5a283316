"""Writing labelled images for a labelling tool or a trainer, one image in memory at a time."""

import itertools
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

import yaml
from PIL import Image

from mmground.formats import rle
from mmground.formats.class_lists import class_caption
from mmground.formats.labelling.common import LabelledImage, Shape
from mmground.formats.labelling.yolo_layout import LABELLED_HERE
from mmground.formats.text_files import write_json_lines
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.labeling.polygons import outline
from mmground.toolkit.labeling.stratification import TRAIN, VAL_SHARE, divide
from mmground.utils.files import distinct_names, relative_path
from mmground.utils.images import is_wide, read_rgb

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png")
_ORIENTATION = 0x0112  # the EXIF tag
_VOC_LIST, _VOC_NAMES = "ImageSets/Main/default.txt", "dataset_meta.json"  # CVAT finds the images and classes by these


@dataclass
class Labels:
    """What to write. `images()` may be called again.

    An image's id is its path from the image folder, and `image_folder` is that folder's path from the labels' own.
    `storage` is the folder that holds every image. `is_one_clip` says that they are all frames of one video.
    `earlier_splits` has the YOLO folder's present copies by name, each with the split that it keeps.
    """

    images: Callable[[], Iterable[LabelledImage]]
    classes: Sequence[str]
    image_folder: str
    model: str
    storage: Path
    is_one_clip: bool = False
    has_tracks: bool = False
    earlier_splits: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """A format that is a folder: the subfolders of the photographs and of their labels, and the file of classes."""

    images: str
    annotations: str
    suffix: str
    classes: str
    lists: tuple[str, ...] = ()

    @property
    def patterns(self) -> list[str]:
        return [self.classes, *self.lists, f"{self.annotations}/**/*{self.suffix}"]


FOLDER_LAYOUTS = {
    "yolo": Layout("images", "labels", ".txt", "data.yaml"),
    "voc": Layout("JPEGImages", "Annotations", ".xml", "classes.txt", (_VOC_LIST, _VOC_NAMES)),
}


def interface_name(tasks: Path) -> str:
    """Of the file beside Label Studio's tasks that holds their labelling interface."""
    return f"{tasks.stem}.config.xml"


def _write(out: Path, *parts: Iterable[str]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for part in parts:
            file.writelines([part] if isinstance(part, str) else part)


def _json_list(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    yield from ((",\n" if number else "\n") + json.dumps(item) for number, item in enumerate(items))
    yield "\n]"


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)


def _when(image: LabelledImage) -> dict[str, Any]:
    return {} if image.frame is None else {"frame": image.frame, "time": image.time}


def write_coco(labels: Labels, out: Path) -> None:
    ids = {name: number for number, name in enumerate(labels.classes, 1)}

    def annotations() -> Iterator[dict[str, Any]]:
        shapes: Any = ((row, shape) for row, image in enumerate(labels.images(), 1) for shape in image.shapes)
        for number, (image_id, shape) in enumerate(shapes, 1):
            x, y, right, bottom = shape.box
            width, height = round(right - x, 2), round(bottom - y, 2)
            own = {"id": number, "image_id": image_id, "category_id": ids[shape.name], "bbox": [x, y, width, height]}
            own["area"] = rle.area(shape.mask) if shape.mask else round(width * height, 2)
            own |= {"iscrowd": 0, "segmentation": shape.mask or [], "score": shape.score}
            yield own | ({"track_id": shape.track_id} if shape.track_id else {})

    info = {"description": f"Model-labelled by {labels.model}", "image_folder": labels.image_folder}
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    images = (
        {"id": row, "file_name": image.id, "width": image.size[0], "height": image.size[1], **_when(image)}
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
            values = {"boxes": shape.box, "scores": shape.score, "masks": shape.mask, "track_ids": shape.track_id}
            for key, value in values.items():
                if value is not None:
                    phrases[shape.name].setdefault(key, []).append(value)
        path = Path(os.path.normpath(os.path.join(labels.image_folder, str(image.id)))).as_posix()
        own = {"id": image.id, "image": path, "width": image.size[0], "height": image.size[1]}
        return {**own, **_when(image), "text": text, "class_list": True, "phrases": list(phrases.values())}

    write_json_lines(out, map(line, labels.images()))


def write_label_studio(labels: Labels, out: Path) -> None:
    """The tasks, and beside them the labelling interface that they need.

    Label Studio serves only the files of a storage, which must lie below its document root. So an address starts
    with the name of the images' folder.
    """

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
        meta = {"image_folder": labels.image_folder, "image": image.id}
        meta |= {} if number else {"classes": list(labels.classes)}
        data = {"image": f"/data/local-files/?d={quote(relative_path(Path(image.where), labels.storage.parent))}"}
        return {
            "data": data,
            "meta": meta,
            "predictions": [{"model_version": labels.model, "score": score, "result": regions}],
        }

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    group = SubElement(view, "RectangleLabels", name="label", toName="image")
    group.extend(Element("Label", value=name) for name in labels.classes)
    _write(out.with_name(interface_name(out)), tostring(view, "unicode"), "\n")
    _write(out, _json_list(task(*item) for item in enumerate(labels.images())), "\n")


def _cvat_shape(shape: Shape, **attributes: str) -> Element:
    attributes |= {"occluded": "0", "z_order": "0"}
    if shape.mask:
        return Element("polygon", attributes, points=";".join(f"{x},{y}" for x, y in outline(shape.mask).tolist()))
    return Element("box", dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, shape.box or ()), strict=True)) | attributes)


def _cvat_images(labels: Labels) -> Iterator[Element]:
    for number, image in enumerate(labels.images()):
        own = image.frame if labels.is_one_clip else number  # in a video's task, CVAT takes the id for the frame
        item = Element("image", id=str(own), name=str(image.id), width=str(image.size[0]), height=str(image.size[1]))
        item.extend(_cvat_shape(shape, label=shape.name, source="auto") for shape in image.shapes)
        yield item


def _cvat_tracks(labels: Labels) -> Iterable[Element]:
    """CVAT shows a shape until the next one, so a track is marked as outside where a frame lacks it."""
    tracks: dict[int | None, Element] = {}
    last: dict[int | None, Shape] = {}
    for image in labels.images():
        now = {shape.track_id: shape for shape in image.shapes}
        for key, shape in (last | now).items():
            track = tracks.setdefault(key, Element("track", id=str(key), label=shape.name, source="auto"))
            track.append(_cvat_shape(shape, frame=str(image.frame), outside=str(int(key not in now)), keyframe="1"))
        last = now
    return tracks.values()


def write_cvat(labels: Labels, out: Path) -> None:
    """CVAT for images 1.1, or with tracks CVAT for video 1.1."""
    meta = Element("meta")
    SubElement(meta, "image_folder").text = labels.image_folder
    task = SubElement(meta, "task")
    if labels.has_tracks:
        (last,) = deque(labels.images(), 1)
        _add(task, size=(last.frame or 0) + 1, mode="interpolation", start_frame=0, stop_frame=last.frame)
        _add(SubElement(task, "original_size"), width=last.size[0], height=last.size[1])
    group = SubElement(task, "labels")
    for name in labels.classes:
        SubElement(SubElement(group, "label"), "name").text = name
    items = itertools.chain([meta], (_cvat_tracks if labels.has_tracks else _cvat_images)(labels))
    head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
    _write(out, head, (tostring(item, "unicode") + "\n" for item in items), "</annotations>\n")


def write_mot(labels: Labels, out: Path) -> None:
    """MOTChallenge's results. Frames and pixels count from 1. So do the classes in column 8, if there are several."""
    ids = {name: number if len(labels.classes) > 1 else -1 for number, name in enumerate(labels.classes, 1)}

    def line(frame: Any, shape: Any) -> str:
        x, y, right, bottom = shape.box
        box = ",".join(f"{side:.2f}" for side in (x + 1, y + 1, right - x, bottom - y))
        return f"{frame + 1},{shape.track_id},{box},{shape.score:.5f},{ids[shape.name]},-1,-1\n"

    _write(out, (line(image.frame, shape) for image in labels.images() for shape in image.shapes))


def _copy_names(labels: Labels) -> Iterator[tuple[str, LabelledImage]]:
    """Each image with its name in a flat folder, whose stem no other has."""

    def flat_name(image: LabelledImage) -> tuple[str, str]:
        name = Path(str(image.id))
        stem = "__".join(part for part in name.with_suffix("").parts if part not in ("..", name.anchor))
        return stem, name.suffix.lower() if name.suffix.lower() in _COMMON_SUFFIXES else ".png"

    return zip(distinct_names(map(flat_name, labels.images())), labels.images(), strict=True)


def _copied(labels: Labels, folder_of: Callable[[LabelledImage], Path]) -> Iterator[tuple[Path, LabelledImage]]:
    """Copy each image as JPEG or PNG with upright pixels, since only some tools turn a photograph by its EXIF tag."""
    for name, image in _copy_names(labels):
        (folder := folder_of(image)).mkdir(parents=True, exist_ok=True)
        if _is_plain(image.path):
            shutil.copyfile(image.path, folder / name)
        else:
            Image.fromarray(read_rgb(image.path)).save(folder / name, quality=95)
        yield folder / name, image


def _is_plain(path: str) -> bool:
    if Path(path).suffix.lower() not in _COMMON_SUFFIXES:
        return False
    with Image.open(path) as image:
        is_common = image.format in ("JPEG", "MPO", "PNG") and not is_wide(image)  # reading EXIF hides a PNG's depth
        return is_common and image.getexif().get(_ORIENTATION, 1) in (0, 1)


def write_yolo(labels: Labels, out: Path) -> None:
    ids = {name: number for number, name in enumerate(labels.classes)}

    def line(shape: Any, size: Any) -> str:
        if shape.mask:
            return f"{ids[shape.name]} {' '.join(f'{side:.6f}' for side in (outline(shape.mask) / size).flat)}\n"
        x, y, right, bottom = (side / length for side, length in zip(shape.box, size * 2, strict=True))
        return f"{ids[shape.name]} {(x + right) / 2:.7f} {(y + bottom) / 2:.7f} {right - x:.7f} {bottom - y:.7f}\n"

    shown = {image.path: {shape.name for shape in image.shapes} for image in labels.images()}
    is_divisible = len(set(image_groups(shown, 2).values())) > 1
    pinned = {image.path: split for name, image in _copy_names(labels) if (split := labels.earlier_splits.get(name))}
    split_of = dict.fromkeys(shown, TRAIN)
    if is_divisible:
        split_of = divide(shown, {"val": VAL_SHARE}, pinned=pinned, exact=False)
    for copy, image in _copied(labels, lambda image: out / "images" / split_of[image.path]):
        lines = (line(shape, image.size) for shape in image.shapes)
        _write(out / "labels" / copy.parent.name / f"{copy.stem}.txt", lines)
    # CVAT takes every other key, such as `nc`, for a subset.
    settings = {**{name: f"images/{name}" for name in sorted(set(split_of.values()))}, "names": dict(enumerate(ids))}
    _write(out / "data.yaml", LABELLED_HERE, yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def write_voc(labels: Labels, out: Path) -> None:
    stems = []
    for copy, image in _copied(labels, lambda _: out / "JPEGImages"):
        stems.append(copy.stem)
        _add(root := Element("annotation"), filename=copy.name)
        _add(SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
        for shape in image.shapes:
            _add(item := SubElement(root, "object"), name=shape.name, difficult=0)
            sides = map(round, shape.box or ())  # most readers take whole numbers only
            _add(SubElement(item, "bndbox"), **dict(zip(("xmin", "ymin", "xmax", "ymax"), sides, strict=True)))
        _write(out / "Annotations" / f"{copy.stem}.xml", tostring(root, "unicode"), "\n")
    _write(out / _VOC_LIST, (f"{stem}\n" for stem in stems))
    _write(out / _VOC_NAMES, json.dumps({"labels": list(labels.classes)}), "\n")
    _write(out / "classes.txt", (f"{name}\n" for name in labels.classes))


WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "voc": write_voc,
    "label-studio": write_label_studio,
    "cvat": write_cvat,
    "jsonl": write_jsonl,
    "mot": write_mot,
}
WITH_MASKS, WITH_TRACKS = ("coco", "yolo", "cvat", "jsonl"), ("coco", "cvat", "jsonl", "mot")
