"""Scored labels, as `mmground label` writes them in COCO or JSONL, as predictions for class data."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmground.errors import GroundingError, counted
from mmground.formats import fields
from mmground.formats.class_lists import default_prompt
from mmground.formats.predictions import Predictions
from mmground.formats.recognise import head_of, is_document, read_entries
from mmground.formats.records import Entry, Records, Source, rows_by_key
from mmground.formats.text_files import json_lines


def is_detections(path: Path) -> bool:
    if path.is_dir() or (head := head_of(path)).startswith(b"<") or is_document(head):
        return True
    first = next(json_lines(path), ("", {}))[1] if head.startswith(b"{") else {}
    return "class_list" in first and "predictions" not in first


def read_detections(path: Path, records: Records, notes: list[str]) -> Iterator[tuple[str, Predictions]]:
    """The predictions for each record whose image the file has. Images and classes are matched by their names."""
    source = Source(path, with_masks=True)
    entries = list(read_entries(source))
    classes = records.source.classes if records.source else ()
    if not classes or not source.classes:
        raise GroundingError(f"{path}: labels can be scored only where they and the data both have classes")
    label_of = {default_prompt(name).casefold(): label for label, name in enumerate(classes)}
    labels = [classes.index(n) if n in classes else label_of.get(default_prompt(n).casefold()) for n in source.classes]
    if unknown := [name for name, label in zip(source.classes, labels, strict=True) if label is None]:
        first = unknown[0]
        if len(unknown) == len(labels):
            raise GroundingError(f"{path}: none of its classes is the data's, such as {first!r} and {classes[0]!r}")
        notes.append(f"{path}: not scored: {counted(len(unknown), 'class')} that the data lacks, such as {first!r}")
    if absent := [name for label, name in enumerate(classes) if label not in labels]:
        notes.append(f"{path}: it lacks {len(absent):,} of the data's classes, such as {absent[0]!r}, which score 0")
    partners = _partners(records, entries, path)
    if spare := len(entries) - len(partners):
        notes.append(f"{path}: {counted(spare, 'image is', 'images are')} not in the data, and not scored")
    for row, entry in partners.items():
        record, found = records[row], entry.record["instances"]
        with fields.located(entry.where):
            if len(entry.scores) != len(found) or None in entry.scores:
                raise GroundingError('each box needs a "score", as in the coco and jsonl formats of `mmground label`')
            sizes = [f"{each['width']}x{each['height']}" for each in (entry.record, record)]
            if sizes[0] != sizes[1] and "None" not in "".join(sizes):
                raise GroundingError(f"the image is {sizes[0]} here, and {sizes[1]} in the data")
            kept = [(i, label) for i, item in enumerate(found) if (label := labels[item["bbox_label"]]) is not None]
            boxes = np.array([found[i]["bbox"] for i, _ in kept]).reshape(-1, 4)
            scores = np.array([fields.as_number(entry.scores[i], '"score"') for i, _ in kept])
            spans = [record["tokens_positive"][label] for _, label in kept]
            masks = [found[i].get("mask") for i, _ in kept]
            yield entry.where, Predictions(record["img_id"], boxes, scores, spans, uses_given_phrases=True, masks=masks)


def _partners(records: Records, entries: list[Entry], path: Path) -> dict[int, Entry]:
    """For each row of the data, the entry whose image's path ends most like its own."""
    tails = [(tail, entry) for entry in entries for tail in _tails(entry.record["img_path"])]
    places, partners = rows_by_key(tail for tail, _ in tails), {}
    for row, record in enumerate(records):
        found = next((places[tail] for tail in _tails(record["img_path"]) if tail in places), [])
        if len(found) > 1:
            first, second = (tails[place][1].record["img_path"] for place in found[:2])
            raise GroundingError(f"{path}: cannot tell whether {record['img_path']} is {first} or {second}")
        if found:
            partners[row] = tails[found[0]][1]
    if not partners:
        raise GroundingError(f"{path}: none of its images is named like one of the data's, {records[0]['img_path']}")
    image, count = Counter(entry.record["img_path"] for entry in partners.values()).most_common(1)[0]
    if count > 1:
        raise GroundingError(f"{path}: cannot tell which of {count} images of the data is {image}")
    return partners


def _tails(image: str) -> list[tuple[str, ...]]:
    """From the whole path down to the name, and last the name without its suffix."""
    parts = Path(os.path.abspath(image)).parts
    return [*(parts[start:] for start in range(len(parts))), ("", Path(image).stem)]
