"""What the writers take: images, each with its `Predictions`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from mmground.formats.predictions import Predictions


@dataclass(frozen=True)
class PredictedImage:
    """A photograph, or a frame of a video."""

    name: str  # its path from the image folder
    path: Path  # where it is once the labels are written
    readable: str  # where it is until then
    size: tuple[int, int]  # width and height
    predictions: Predictions
    class_ids: Sequence[int]  # of each prediction, from 0
    frame: int | None  # from 0
    time: float | None


@dataclass(frozen=True)
class Labels:
    images: Sequence[PredictedImage]
    classes: Sequence[str]
    model: str  # its name
    image_folder: str  # from the folder of the labels
    storage: Path  # the folder that holds every image
    copies: Mapping[str, str]  # for each `readable` image, the path of its copy within a YOLO or VOC folder
    is_one_clip: bool
    has_tracks: bool


def write_lines(out: Path, lines: Iterable[str]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def add_children(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)
