"""The split files of ReSC, TransVG and their successors: a pickled list with a row for each expression."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.records import Entry, Record, Source, make_record, whole_phrase

_REFERIT_IMAGE = re.compile(r"\d+\.jpg")


def read(source: Source, rows: Sequence[Any]) -> Iterator[Entry]:
    """Samples are numbered from 0. The files give no image sizes."""
    folder = source.image_folder()
    for position, row in enumerate(rows):
        where = f"{source.path}, row {position}"
        with fields.located(where):
            record = _record(position, fields.as_list(row, "a row"), folder)
        yield Entry(where, record)


def _record(position: int, row: Sequence[Any], folder: str) -> Record:
    if len(row) not in (3, 5):
        raise fields.wrong("a row", "(image, box, phrase) or (image, mask, box, sentence, attributes)", row)
    image = fields.as_text(row[0], "the image")
    if len(row) == 3:
        box, text = fields.as_box(row[1], "the box"), row[2]
    else:
        box, text = fields.as_box(row[2], "the box", xywh=_is_xywh(image)), row[3]
    text = fields.as_caption(text, "the sentence")
    path, stem = os.path.join(folder, image), Path(image).stem
    return make_record(position, path, (None, None), text, [whole_phrase(text)], [[box]], source_image_id=stem)


def _is_xywh(image: str) -> bool:
    """The rows do not say how their box is written; the data set does, and the image's name gives that away."""
    name = Path(image).name
    if name.startswith("COCO_"):
        return True
    if _REFERIT_IMAGE.fullmatch(name):
        return False
    raise GroundingError(
        f"cannot tell whether the box is xywh or xyxy: {image!r} is named like neither a COCO nor a ReferItGame image; "
        "write rows of (image, xyxy box, phrase) instead"
    )
