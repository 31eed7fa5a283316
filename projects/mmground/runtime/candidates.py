"""Another detector's boxes, for a model that can choose among them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.files import PathLike, os_to_text
from mmground.formats.predictions import Predictions, read_predictions, to_array
from mmground.runtime.queries import Query


def with_boxes(queries: Iterable[Query], boxes: Any) -> Iterator[Query]:
    """The queries of one image, each with these (N, 4) xyxy boxes."""
    try:
        array = to_array(boxes) if len(boxes) else np.zeros((0, 4))
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.ndim != 2 or array.shape[1] != 4:
        raise GroundingError("`candidates` are the boxes of one image, each [x1, y1, x2, y2] in its pixels")
    checked, photo = Predictions(0, array, np.ones(len(array))).boxes.tolist(), None
    for query in queries:
        if query.photo is not (photo := photo or query.photo):
            raise GroundingError("`candidates` are the boxes of one image, and there are several images")
        yield replace(query, metainfo={**query.metainfo, "candidates": checked})


class CandidateFile:
    """The boxes of a predictions file, by the file name of each line's `image`.

    A query gets those of the lines with its own text, and where there is none, all of its image's.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.lines: dict[str, list[Predictions]] = {}
        self._paths: dict[tuple[bool, str], str] = {}
        for where, line in read_predictions(path):
            if "image" not in line.stated:
                raise GroundingError(f'{where}: a line of candidates needs the name of its "image"')
            self.lines.setdefault(self._name(line.stated["image"], is_asked=False), []).append(line)

    def _name(self, image: str, is_asked: bool) -> str:
        name = PureWindowsPath(os_to_text(image)).name
        if (other := self._paths.setdefault((is_asked, name), image)) != image:
            raise GroundingError(f"{self.path}: candidates go by file names, and {other} and {image} share theirs")
        return name

    def __call__(self, query: Query) -> Query:
        if not (lines := self.lines.get(self._name(query.photo.name, is_asked=True))):
            raise GroundingError(f"{self.path}: there is no line for the image {query.photo.name}")
        lines = [line for line in lines if line.stated.get("text") == query.text] or lines
        boxes = np.unique(np.concatenate([line.boxes for line in lines]), axis=0)
        return replace(query, metainfo={**query.metainfo, "candidates": boxes.tolist()})
