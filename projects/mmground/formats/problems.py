"""What can be wrong with a record that was read."""

from collections.abc import Iterator
from dataclasses import dataclass

from mmground.formats.records import Entry
from mmground.spans import span_faults

# The public data sets hold some of these, and they count in published scores.
TOLERATED = ("empty_box", "outside_box")
UNIT_SCALE = "on a scale of 0 to 1; boxes are [x1, y1, x2, y2] in pixels, so multiply by the image's width and height"
_EDGE = 1.0  # pixels: rounding and 1-based coordinates leave boxes this far outside


@dataclass(frozen=True)
class Problem:
    kind: str
    where: str
    sample: int | str | None
    cause: str

    def __str__(self) -> str:
        sample = "" if self.sample is None else f" (sample {self.sample!r})"
        return f"{self.where}{sample}: {self.cause}"


def entry_problems(entry: Entry, seen_ids: set[str]) -> list[Problem]:
    """The problems that show without the image. The record's id is added to `seen_ids`."""
    record = entry.record
    faults = [("bad_span", cause) for cause in entry.lost_phrases] + list(entry.doubts)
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
    sides = [side for item in record["instances"] for side in item["bbox"]]
    if sides and max(map(abs, sides)) <= 1.05 and any(side % 1 for side in sides):
        faults.insert(0, ("unit_scale", f"the boxes, such as {sides[:4]}, are {UNIT_SCALE}"))
        faults = [fault for fault in faults if fault[0] != "inverted_box"]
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
