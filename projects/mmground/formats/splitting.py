"""Dividing a data set by image."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.formats import jsonl
from mmground.formats.reading import read_records
from mmground.formats.records import Records
from mmground.formats.text_files import json_lines, write_json_lines
from mmground.images import image_digest, read_rgb
from mmground.outputs import Output


def assign_splits(records: Records, shares: Mapping[str, float], seed: int = 0) -> list[str]:
    """The split of each record. `shares` are of the images, each at least one; the rest are "train".

    Paths to one file, and its copies, are one image, and the order of the records does not matter.
    """
    if not all(0 <= share < 1 for share in shares.values()) or not 0 < sum(shares.values()) < 1:
        raise GroundingError(f"the shares must be fractions that add up to between 0 and 1, not {dict(shares)}")
    paths = [record["img_path"] for record in records]
    file_of = _first_copies(set(paths))
    files = sorted(set(file_of.values()))
    random.Random(seed).shuffle(files)
    names = [name for name, share in shares.items() if share for _ in range(max(1, round(share * len(files))))]
    if len(names) >= len(files):
        raise GroundingError(f"{len(files)} images are too few for these shares: none would be left for training")
    split_of = dict(zip(files, names, strict=False))
    return [split_of.get(file_of[path], "train") for path in paths]


def _first_copies(paths: set[str]) -> dict[str, str]:
    """For each path, the first file by name that has the same bytes. Only files of equal size are read.

    A picture of one colour is a placeholder, and no copy of a photograph.
    """
    real = {path: os.path.realpath(path) for path in paths}
    sizes = {file: os.path.getsize(file) for file in sorted(set(real.values())) if os.path.isfile(file)}
    counts, first = Counter(sizes.values()), dict[str, str]()
    copies = {
        file: first.setdefault(image_digest(file), file) for file, size in sizes.items() if size and counts[size] > 1
    }
    originals = {original for file, original in copies.items() if file != original}
    blank = {file for file in originals if not np.ptp(read_rgb(file), axis=(0, 1)).any()}
    return {path: file if copies.get(file) in blank else copies.get(file, file) for path, file in real.items()}


def write_splits(records: Records, splits: list[str], folder: Path, overwrite: bool = False) -> dict[str, Path]:
    """Write SPLIT.jsonl files, in place of an earlier division of these images."""
    targets = {name: folder / f"{name}.jsonl" for name in sorted(set(splits))}
    others = (folder / f"{name}.jsonl" for name in ("val", "test") if name not in targets)
    parts = [path.name for path in (*targets.values(), *(path for path in others if _shares_images(path, records)))]
    output = Output.folder(folder, "split", overwrite, [records.source.path if records.source else None], parts)
    with output.replacing() as stage:
        for name, target in targets.items():
            lines = (line for line, own in zip(_lines(records, folder), splits, strict=True) if own == name)
            write_json_lines(stage / target.name, lines)
    return targets


def _shares_images(path: Path, records: Records) -> bool:
    """Whether a file beside the new splits would test on their images. A test set of other images may stay."""
    try:
        theirs = {os.path.realpath(record["img_path"]) for record in read_records(path, skip_bad_samples=True)}
    except GroundingError:  # it is absent, or no data
        return False
    return any(os.path.realpath(record["img_path"]) in theirs for record in records)


def _lines(records: Records, folder: Path) -> Iterator[dict[str, Any]]:
    """The project's own lines stay as they were written, but for their id and the way to their image."""
    if records.source is None or records.source.format != "jsonl":
        flag = {"class_list": True} if records.source and records.source.classes else {}
        return (jsonl.to_line(record, folder) | flag for record in records)
    originals = (line for _, line in json_lines(records.source.path))
    return (
        {**line, "id": record["img_id"], "image": jsonl.relative_image(record, folder)}
        for record, line in zip(records, originals, strict=True)
    )
