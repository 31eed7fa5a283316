"""COCO's result files, in which LVIS and D³ are scored too, and OmniLabel's: a JSON list with an entry for each box."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError, counted
from mmground.formats import fields
from mmground.formats.predictions import Predictions
from mmground.formats.recognise import head_of
from mmground.formats.records import Record, Records
from mmground.formats.segmentation import as_rle
from mmground.formats.text_files import json_document

_Groups = dict[str, list[tuple[str, Any]]]  # each image's entries, with their places


def is_coco_results(path: Path) -> bool:
    head = head_of(path) if path.is_file() else b""
    return head.startswith(b"[") and bool(re.search(rb'"(bbox|segmentation)"\s*:', head))


def read_coco_results(path: Path, records: Records, notes: list[str]) -> Iterator[tuple[str, Predictions]]:
    """The predictions for every record, since the format does not name an image in which nothing was found."""
    groups: _Groups = {str(record["img_id"]): [] for record in records}
    for position, entry in enumerate(json_document(path)):
        with fields.located(where := f"{path}, entry {position}"):
            if (key := fields.id_key(fields.required(entry, "image_id"))) not in groups:
                raise GroundingError(f"unknown id {entry['image_id']!r}; the data's are like {next(iter(groups))!r}")
        groups[key].append((where, entry))
    shared, total, kept = records.source.category_ids if records.source else (), 0, 0
    _check_numbering(path, records, shared, groups)
    for record in records:
        ids = record.get("category_ids") or shared
        if not ids and len(record["tokens_positive"]) > 1:
            raise GroundingError(f"{path}: COCO's results need data with category ids, or with one phrase a sample")
        label_of, found = {key: label for label, key in enumerate(ids)}, []
        for where, entry in groups.pop(str(record["img_id"])):
            with fields.located(where):
                detections = list(_detections(entry, record, label_of))
            found += [row for row in detections if row[0] is not None]
            total += len(detections)
        kept += len(found)
        labels, scores, boxes, masks = ([row[column] for row in found] for column in range(4))
        spans = [record["tokens_positive"][label] for label in labels]
        with fields.located(where := f"{path}, image {record['img_id']!r}"):
            line = record["img_id"], np.reshape(boxes, (-1, 4)), np.array(scores, np.float64), spans
            predictions = Predictions(*line, labels=np.array(labels, np.int64), uses_given_phrases=True, masks=masks)
        yield where, predictions
    if not kept:
        raise GroundingError(f"{path}: none of its category ids is scored in its image")
    if kept < total:
        notes.append(f"{path}: left out {counted(total - kept, 'box')} of categories that are not scored in that image")


def _check_numbering(path: Path, records: Records, shared: Sequence[str], groups: _Groups) -> None:
    """Refuse ids that the data lacks, if they are the classes' places in its list, counted from 0 or from 1."""
    sets: dict[Any, tuple[set[str], set[str]]] = {}
    for record in records:
        known, used = sets.setdefault(record.get("dataset_name"), (set(shared), set()))
        known.update(record.get("category_ids", ()))
        entries = groups[str(record["img_id"])]
        used.update(fields.id_key(entry["category_id"]) for _, entry in entries if "category_id" in entry)
    lists_all = records[0].get("benchmark", {"name": "sets"})["name"] == "sets"  # LVIS checks only some in each image
    for known, used in (pair for pair in sets.values() if pair[0]):
        unknown = used - known
        if "0" in unknown or (lists_all and unknown and used <= set(map(str, range(len(known) + 1)))):
            ids = sorted(known, key=lambda key: (len(key), key))
            raise GroundingError(
                f"{path}: the data has no category {min(unknown, key=lambda key: (len(key), key))}; "
                f'"category_id" must be the "id" of the data\'s category, from {ids[0]} to {ids[-1]}, and not its '
                "place in the list"
            )


def _detections(entry: Any, record: Record, label_of: dict[str, int]) -> Iterator[tuple[Any, ...]]:
    """The label, the score, the box and the mask, for each category of an entry."""
    mask = as_rle(entry.get("segmentation"), record["width"], record["height"])
    given = coco_mask.toBbox(mask).tolist() if mask and "bbox" not in entry else fields.required(entry, "bbox")
    box = fields.as_box(given, '"bbox"', xywh=True)
    if "description_ids" in entry:
        ids, scores = (fields.as_list(fields.required(entry, key), f'"{key}"') for key in ("description_ids", "scores"))
        if len(ids) != len(scores):
            raise GroundingError(f'there are {len(ids)} "description_ids" but {len(scores)} "scores"')
    else:
        ids, scores = [label_of and fields.required(entry, "category_id")], [fields.required(entry, "score")]
    for key, score in zip(map(fields.id_key, ids), scores, strict=True):
        if key not in label_of and record.get("benchmark", {}).get("name") == "d3":  # its scorer would count the box
            raise GroundingError(f"description {key} is not of this image's group; for all of them, use --split inter")
        yield label_of.get(key) if label_of else 0, fields.as_number(score, "a score"), box, mask
