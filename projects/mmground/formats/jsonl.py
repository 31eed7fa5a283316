"""The project's own format: one JSON object a line, with phrases given by their words or their spans."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields
from mmground.formats.limits import MAX_BOXES, MAX_CLASS_CHARACTERS, MAX_PHRASES, check_limit
from mmground.formats.records import Entry, Record, Source, boxes_by_phrase, check_counts, instance, make_record
from mmground.formats.text_files import json_lines
from mmground.spans import check_spans, find_phrase, phrase_text
from mmground.utils.files import relative_path, text_to_os

_CARRIED = ("source_image_id", "sentence_id", "dataset_name")
_LINE_KEYS = ("id", "image", "text", "width", "height", "phrases", *_CARRIED)
_KNOWN = {*_LINE_KEYS, "spans", "occurrence", "types", "ignored_boxes"}
_SIDE = re.compile(
    r"c?[xy][_-]?(?:[012]|min|max|tl|br|center|centre)?|[wh]|width|height|left|top|right|bottom", re.IGNORECASE
)
_BOX_AS_TEXT = re.compile(r"[\[( ]*(?:-?[\d.]+[,; ]+){3}-?[\d.]+[\]) ]*")


def read(source: Source) -> Iterator[Entry]:
    folder = source.image_folder(source.path.parent)
    for position, (where, line) in enumerate(json_lines(source.path)):
        with fields.located(where):
            img_id = position if line.get("id") is None else fields.as_id(line["id"], '"id"')
        with fields.located(f"{where} (sample {img_id!r})"):
            is_list = fields.as_flag(line.get("class_list"), '"class_list"')
            entry = _entry(where, line, img_id, folder, is_list)
            names = tuple(phrase_text(line["text"], spans) for spans in entry.record["tokens_positive"] if is_list)
            if position and names != source.classes:
                raise GroundingError(
                    'with "class_list", every line has that key, and the same phrases in the same order'
                )
            source.classes = names
        yield entry


def _entry(where: str, line: dict[str, Any], img_id: int | str, folder: str, is_list: bool) -> Entry:
    text = (fields.as_text if is_list else fields.as_caption)(fields.required(line, "text"), '"text"')
    check_limit(len(text), MAX_CLASS_CHARACTERS + 2 * MAX_PHRASES, "characters in a list of classes")
    image = fields.as_text(fields.required(line, "image"), '"image"').replace("\\", "/")
    given = fields.as_list(line.get("phrases") or [], '"phrases"')
    check_limit(len(given), MAX_PHRASES, "phrases in a sample")
    without_boxes = bool(given) and not any("boxes" in fields.as_object(phrase, "a phrase") for phrase in given)
    _refuse_misspelt(line, "boxes" if without_boxes else "phrases", without_boxes or line.get("phrases") is None)
    phrases: list[list[list[int]]] = []
    scores: list[Any] = []
    boxes, ignored, types, lost = [], [], [], []
    for phrase in given:
        _refuse_misspelt(fields.as_object(phrase, "a phrase"), "boxes", phrase.get("boxes") is None)
        phrase_boxes, ignored_boxes = _boxes(phrase, "boxes"), _boxes(phrase, "ignored_boxes")
        spans = phrase_spans(phrase, text)
        if isinstance(spans, str):
            lost.append(spans)
            continue
        ignored += [instance(box, len(phrases), ignore=True) for box in ignored_boxes]
        phrases.append(spans)
        boxes.append(phrase_boxes)
        scores += phrase["scores"] if isinstance(phrase.get("scores"), list) else [None] * len(phrase_boxes)
        types.append([fields.as_text(name, "a type") for name in fields.as_list(phrase.get("types") or [], '"types"')])
    carried = {key: fields.as_id(line[key], f'"{key}"') for key in _CARRIED if line.get(key) is not None}
    path, size, any_types = _join(folder, image), coco_json.image_size(line), types if any(types) else None
    record = make_record(img_id, path, size, text, phrases, boxes, phrase_types=any_types, **carried)
    record["instances"] += ignored
    if isinstance(line.get("split"), str):
        record["dataset_name"] = "_".join(str(part) for part in (record.get("dataset_name"), line["split"]) if part)
    check_counts(record)
    return Entry(where, record, lost, scores=scores)


def _join(folder: str, image: str) -> str:
    """One spelling for each path. Leaving a linked folder by ".." leads somewhere else than the text suggests."""
    path = os.path.join(folder, text_to_os(image))
    if ".." in image and os.path.realpath(path) != os.path.realpath(os.path.normpath(path)):
        return os.path.realpath(path)
    return os.path.normpath(path)


def _refuse_misspelt(parent: Mapping[str, Any], key: str, is_missing: bool) -> None:
    """Boxes or phrases under another name would silently leave the sample without boxes."""
    for other in (other for other in parent if is_missing and other not in _KNOWN):
        is_near = other in ("box", "bbox", "boxes") or difflib.get_close_matches(other.lower(), [key], cutoff=0.8)
        if is_near or _holds_boxes(parent[other]) or (_SIDE.fullmatch(other) and _holds_boxes(dict(parent), False)):
            raise GroundingError(f'found "{other}" but no "{key}"; the form is "phrases": [{{"text", "boxes"}}]')


def _holds_boxes(value: Any, nested: bool = True) -> bool:
    """Whether a value is, or has inside it, four numbers, corner points, or an object of a box's sides."""
    if isinstance(value, str):
        return bool(_BOX_AS_TEXT.fullmatch(value))
    if isinstance(value, dict):
        sides = sum(bool(_SIDE.fullmatch(key)) for key in value)
        return sides >= 4 or (nested and any(map(_holds_boxes, value.values())))
    if not isinstance(value, list):
        return False
    inner = [item.values() if isinstance(item, dict) else item for item in value if isinstance(item, (list, dict))]
    is_polygon = len(inner) > 1 and all(len(point) == 2 and all(map(_is_number, point)) for point in inner)
    return (len(value) == 4 and all(map(_is_number, value))) or is_polygon or any(map(_holds_boxes, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and value.replace(".", "", 1).isdecimal())


def _boxes(phrase: Mapping[str, Any], key: str) -> list[list[float]]:
    boxes = fields.as_list([] if phrase.get(key) is None else phrase[key], f'"{key}"')
    check_limit(len(boxes), MAX_BOXES, "boxes in a sample")
    return [fields.as_box(box, f'each box of "{key}"') for box in boxes]


def phrase_spans(phrase: Mapping[str, Any], text: str) -> list[list[int]] | str:
    """The spans of a phrase, or why it has none in this caption."""
    if phrase.get("spans") is not None:
        spans = fields.as_spans(phrase["spans"], '"spans"')
        held, stated = phrase_text(text, spans), phrase.get("text")
        if stated is not None and fields.as_text(stated, "a phrase").casefold().split() != held.casefold().split():
            return f"the spans {spans} hold {held!r}, not the phrase {stated!r}, in the caption {text!r}"
        return spans
    if phrase.get("text") is None:
        raise GroundingError('a phrase needs "text" or "spans"')
    words = fields.as_caption(phrase["text"], 'the "text" of a phrase')
    occurrence = phrase.get("occurrence")
    occurrence = None if occurrence is None else fields.as_integer(occurrence, '"occurrence"')
    try:
        return [list(find_phrase(text, words, occurrence))]
    except GroundingError as error:
        return str(error)


def read_phrase(phrase: Any, text: str) -> list[list[int]]:
    """The checked spans of a phrase that is given as in a data file, or by its words alone."""
    spans = phrase_spans({"text": phrase} if isinstance(phrase, str) else fields.as_object(phrase, "a phrase"), text)
    if isinstance(spans, str):
        raise GroundingError(spans)
    check_spans(text, spans)
    return spans


def relative_image(record: Record, folder: Path) -> str:
    """The record's `image` in a file that lies in `folder`."""
    image = Path(record["img_path"])
    return relative_path(image.parent.resolve() / image.name, folder.resolve())


def to_line(record: Record, folder: Path) -> dict[str, Any]:
    """A record as a line of a file in `folder`."""
    line = {"id": record["img_id"], "image": relative_image(record, folder)}
    line.update((key, record[key]) for key in ("width", "height", *_CARRIED, "text") if record.get(key) is not None)
    line["phrases"] = []
    groups = zip(record["tokens_positive"], boxes_by_phrase(record), boxes_by_phrase(record, True), strict=True)
    for label, (spans, boxes, ignored) in enumerate(groups):
        phrase = {"text": phrase_text(record["text"], spans), "spans": spans, "boxes": boxes}
        if ignored:
            phrase["ignored_boxes"] = ignored
        if "phrase_types" in record:
            phrase["types"] = record["phrase_types"][label]
        line["phrases"].append(phrase)
    for spans in record.get("unboxed_phrases", ()):
        line["phrases"].append({"text": phrase_text(record["text"], spans), "spans": spans, "boxes": []})
    return line
