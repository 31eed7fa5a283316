"""What can be wrong with a record that was read."""

from collections.abc import Iterator
from dataclasses import dataclass

from mmground.formats.records import Entry
from mmground.spans import span_faults

TOLERATED = ("empty_box", "outside_box")  # the public data sets hold some, and they count in published scores
_EDGE = 1.0  # pixels: rounding and 1-based coordinates leave boxes this far outside


@dataclass(frozen=True)
class Problem:
    kind: str
    where: str
    sample: int | str
    cause: str

    def __str__(self) -> str:
        return f"{self.where} (sample {self.sample!r}): {self.cause}"


def entry_problems(entry: Entry, seen_ids: set[str]) -> list[Problem]:
    """The problems that show without the image. The record's id is added to `seen_ids`."""
    record = entry.record
    faults = [("bad_span", cause) for cause in entry.lost_phrases]
    if str(record["img_id"]) in seen_ids:
        faults.append(("repeated_id", f"the id {record['img_id']!r} is repeated"))
    seen_ids.add(str(record["img_id"]))
    if not record["text"].strip():
        faults.append(("blank_caption", "the caption is blank"))
    else:
        for phrase in record["tokens_positive"]:
            faults.extend(("bad_span", cause) for cause in span_faults(record["text"], phrase))
    for item in record["instances"]:
        faults.extend(box_faults(item["bbox"], record["width"], record["height"]))
    return [Problem(kind, entry.where, record["img_id"], cause) for kind, cause in faults]


def box_faults(box: list[float], width: int | None, height: int | None) -> Iterator[tuple[str, str]]:
    x1, y1, x2, y2 = box
    if x2 < x1 or y2 < y1:
        yield "inverted_box", f"the box {box} is inverted; boxes are [x1, y1, x2, y2] with x1 < x2 and y1 < y2"
    elif x2 == x1 or y2 == y1:
        yield "empty_box", f"the box {box} is empty"
    elif min(x1, y1) < -_EDGE or (width and x2 > width + _EDGE) or (height and y2 > height + _EDGE):
        size = f", which is {width}x{height}" if width and height else ""
        yield "outside_box", f"the box {box} reaches outside the image{size}"
