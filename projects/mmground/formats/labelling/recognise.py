"""Telling a labelling tool's files and folders by their content, and finding their splits."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats.labelling import cvat, label_studio, labelme, voc, yolo
from mmground.formats.labelling.common import SPLIT_NAMES, files_in, spellings
from mmground.formats.records import Entry, Source
from mmground.formats.text_files import xml_document

Reader = Callable[[Source], Iterator[Entry]]
READERS: dict[str, Reader] = {
    "voc": voc.read,
    "yolo": yolo.read,
    "cvat": cvat.read,
    "labelme": labelme.read,
    "label-studio": label_studio.read,
}
_START = rb"(?:<\?xml.*?\?>\s*|<!--.*?-->\s*)*"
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


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**14).removeprefix(b"\xef\xbb\xbf").lstrip()


def file_format(path: Path) -> str | None:
    """The format of a file that one of `READERS` takes. One that is known but not read is refused by its name."""
    if path.suffix.lower() in (".yaml", ".yml", ".names") or path.name == "classes.txt":
        return "yolo"
    head = _start_of(path)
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


def split_places(folder: Path) -> dict[str, Path]:
    """The subfolder or the COCO file of each split, in the layouts of Roboflow, CVAT and COCO."""
    known = {name for names in SPLIT_NAMES.values() for name in names}
    files = {
        path.stem.removeprefix("instances_").lower(): path
        for path in sorted(folder.glob("annotations/instances_*.json"))
    }
    return files or {
        path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir() and path.name.lower() in known
    }


def folder_format(source: Source) -> str | None:
    """The format of a folder. Where one subfolder or file holds the data, `source` is pointed at that."""
    folder = source.path
    if (listing := yolo.names_file(folder)) and yolo.yaml_splits(listing):
        return "yolo"
    if any(folder.glob("Annotations/*.xml")):
        return "voc"
    if any(folder.glob("[!.]*.jsonl")):
        return None
    if not any(folder.glob("[!.]*.json")) and (places := split_places(folder)):
        wanted = (
            places
            if source.split is None
            else [
                name for name in places if name.rstrip("0123456789") in spellings(source.split) or name == source.split
            ]
        )
        if len(wanted) != 1:
            raise GroundingError(f"{folder}: choose a split (--split): {', '.join(places)}")
        source.path, source.split = places[next(iter(wanted))], None
        return folder_format(source) if source.path.is_dir() else None
    own = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in (".xml", ".json")]
    kinds = {
        path: file_format(path)
        for path in (own or files_in(folder, ".xml", ".json"))[:3]
        if path.name != "notes.json" and ".config." not in path.name
    }
    if len(found := set(kinds.values())) == 1 and (kind := found.pop()):
        if kind not in ("voc", "labelme"):
            if len(kinds) > 1:
                raise GroundingError(f"{folder}: give one of its files: {', '.join(path.name for path in kinds)}")
            source.path = next(iter(kinds))
        return kind
    labels = [] if kinds else yolo.label_files(folder)[:20]
    if any(re.match(rb"\d+ ", _start_of(path)) for path in labels) or (labels and listing):
        return "yolo"
    for path in [] if kinds else [*labels[:1], *files_in(folder, ".csv", ".tfrecord")[:1]]:
        file_format(path)
    return None


def own_splits(path: Path) -> list[str]:
    """Which of train, val and test a labelling tool's file or folder has."""
    folder = path if path.is_dir() else path.parent
    listing = yolo.names_file(folder) if path.is_dir() or file_format(path) == "yolo" else None
    names: list[str] = []
    if listing and (places := yolo.yaml_splits(listing)):
        names = list({str(value): key for key, value in reversed(places.items())}.values())  # val may repeat train
    elif path.is_dir():
        names = list(voc.split_lists(path) or split_places(path))
    if (
        not names
        and (file := path / "annotations.xml" if path.is_dir() else path).is_file()
        and file_format(file) == "cvat"
    ):
        names = cvat.subsets(xml_document(file))
    return [split for split, words in SPLIT_NAMES.items() if any(name.rstrip("0123456789") in words for name in names)]
