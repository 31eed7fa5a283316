"""ODVG, the JSON Lines format of mmdet's Grounding DINO."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.limits import MAX_BOXES, MAX_PHRASES, check_limit
from mmground.formats.records import Entry, Source, make_record
from mmground.formats.text_files import json_lines
from mmground.spans import find_phrase


def read(source: Source) -> Iterator[Entry]:
    """Regions with the same spans are one phrase. Samples are numbered from 0."""
    folder = source.image_folder(source.path.parent / "images")
    for position, (where, line) in enumerate(json_lines(source.path)):
        with fields.located(where):
            entry = _entry(where, line, position, folder)
        yield entry


def _entry(where: str, line: dict[str, Any], position: int, folder: str) -> Entry:
    if "detection" in line and "grounding" not in line:
        raise GroundingError('an ODVG "detection" line has no caption; read the COCO file that it was made from')
    grounding = fields.required(line, "grounding")
    text = fields.as_caption(fields.required(grounding, "caption"), '"caption"')
    regions = fields.as_list(fields.required(grounding, "regions"), '"regions"')
    check_limit(len(regions), MAX_PHRASES, "phrases in a sample")
    boxes: dict[tuple[tuple[int, ...], ...], list[list[float]]] = {}
    lost = []
    for region in regions:
        own = _boxes(region)
        if region.get("tokens_positive") is not None:
            spans = [tuple(span) for span in fields.as_spans(region["tokens_positive"], '"tokens_positive"')]
        else:
            given = fields.required(region, "phrase")
            parts = [fields.as_caption(part, '"phrase"') for part in (given if isinstance(given, list) else [given])]
            try:
                spans = [find_phrase(text, part) for part in parts]
            except GroundingError as error:
                lost.append(f'{str(error).partition("; choose with")[0]}; give the region "tokens_positive"')
                continue
        boxes.setdefault(tuple(spans), []).extend(own)
    record = make_record(
        position,
        os.path.join(folder, fields.as_text(fields.required(line, "filename"), '"filename"')),
        (fields.as_size(line.get("width"), '"width"'), fields.as_size(line.get("height"), '"height"')),
        text,
        [[list(span) for span in phrase] for phrase in boxes],
        list(boxes.values()),
    )
    return Entry(where, record, lost)


def _boxes(region: Mapping[str, Any]) -> list[list[float]]:
    given = fields.as_list(fields.required(region, "bbox"), '"bbox"')
    check_limit(len(given), MAX_BOXES, "boxes in a sample")
    is_one_box = len(given) > 0 and not isinstance(given[0], list)
    return [fields.as_box(box, '"bbox"') for box in ([given] if is_one_box else given)]
