"""Telling a labelling tool's files and folders by their content, and finding their splits."""

import re
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats.records import Source
from mmground.formats.split_names import split_kind
from mmground.formats.text_files import start_of

_START = rb"(?:<\?xml.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE[^>]*>\s*)*"
_READ = {
    "voc": _START + rb"<annotation[\s>]",
    "cvat": _START + rb"<annotations[\s>]",
    "labelme": rb'\{(?:.*"shapes"\s*:\s*\[.*"(?:imagePath|shape_type|points)"|\s*"imagePath"|.{0,400}"imageData")',
    "label-studio": rb'\[\s*\{.*"(?:original_width|data"\s*:\s*\{|was_cancelled|annotation_id)',
}
_NOT_READ = {
    "VGG Image Annotator (VIA)": rb'.*"?(?:_via_img_metadata|shape_attributes)',
    "Create ML": rb'\[\s*\{.*"annotations?"\s*:\s*\[.*"coordinates"',
    "Supervisely": rb'\{.*"classTitle"',
    "VoTT": rb'\{.*"assets?"\s*:.*"boundingBox"',
    "Datumaro": rb'\{.*"categories"\s*:\s*\{\s*"label"',
    "Labelbox": rb'[\[{].*"(?:data_row|Labeled Data)"',
    "SageMaker Ground Truth": rb'\{\s*"source-ref"',
    "Open Images CSV": rb"ImageID,",
    "CSV": rb"[^\n{\[]*[,;\t]\W?x_?min\b",
    "KITTI": rb"[A-Za-z_]+(?: +-?[\d.]+){14,15}\s",
    "YOLO labels of one image (give the folder)": rb"\d+(?: +[\d.e-]+){4,}\s*(?:\n|$)",
    "XML of an unknown tool": rb"<",
}


def file_format(path: Path) -> str | None:
    """The format of a labelling tool's file, or None. One that is known but not read is refused by its name."""
    if path.suffix.lower() in (".yaml", ".yml", ".names", ".labels", ".data") or path.name == "classes.txt":
        return "yolo"
    head = start_of(path)
    if re.match(rb'\{[^\n]*"(?:image|filename)"\s*:\s*"', head) and re.match(rb'[^\n]*"(?:text|grounding)"', head):
        return None  # a line of ours, whatever else it holds
    if found := next((name for name, pattern in _READ.items() if re.match(pattern, head, re.DOTALL)), None):
        return found
    for name, pattern in _NOT_READ.items():
        if re.match(pattern, head, re.DOTALL) or (name == "CSV" and path.suffix.lower() == ".csv"):
            raise GroundingError(
                f"{path}: this is {name}, which is not read; export COCO, Pascal VOC, YOLO or CVAT XML"
            )
    if ".tfrecord" in path.name:
        raise GroundingError(f"{path}: this is TFRecord, which is not read; export COCO, Pascal VOC, YOLO or CVAT XML")
    return None


def _split_places(folder: Path) -> dict[str, Path]:
    """The COCO file or the subfolder of each split, in the layouts of COCO, CVAT and Roboflow."""
    files = sorted(folder.glob("instances_*.json"))
    if not files and any(folder.glob("[!.]*.json")):
        return {}
    files = files or sorted(folder.glob("annotations/instances_*.json"))
    return {path.stem.removeprefix("instances_").lower(): path for path in files} or {
        path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir() and split_kind(path.name)
    }


def folder_format(source: Source) -> str | None:
    """The format of a folder. Where one subfolder or file holds the data, `source` is pointed at that."""
    from mmground.formats.labelling import yolo_layout
    from mmground.formats.labelling.common import files_in

    folder = source.path
    if (listing := yolo_layout.names_file(folder)) and yolo_layout.split_places(listing):
        return "yolo"
    if any(folder.glob("Annotations/*.xml")):
        return "voc"
    if any(folder.glob("[!.]*.jsonl")):
        return None
    if places := _split_places(folder):
        source.path, source.split = places[str(source.choose_split(list(places)))], None
        return folder_format(source) if source.path.is_dir() else None
    at_top = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in (".xml", ".json")]
    kinds = {
        path: file_format(path)
        for path in (at_top or files_in(folder, ".xml", ".json"))[:3]
        if path.name != "notes.json" and ".config." not in path.name
    }
    if len(found := set(kinds.values())) == 1 and (kind := found.pop()):
        if kind not in ("voc", "labelme"):
            if len(kinds) > 1:
                raise GroundingError(f"{folder}: give one of its files: {', '.join(path.name for path in kinds)}")
            source.path = next(iter(kinds))
        return kind
    labels = [] if kinds else yolo_layout.label_files(folder)[:20]
    if any(map(yolo_layout.has_boxes, labels)) or (labels and listing):
        return "yolo"
    for path in [] if kinds else [*labels[:1], *files_in(folder, ".csv", ".tfrecord")[:1]]:
        file_format(path)
    return None
