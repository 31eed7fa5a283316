"""Counting a data set and finding all of its problems in one pass."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats import flickr, frames, pickles, refer
from mmground.formats.exclusion import ImageSet
from mmground.formats.problems import Problem, entry_problems
from mmground.formats.reading import paused_collector
from mmground.formats.recognise import read_entries
from mmground.formats.records import Entry, ImageList, Record, Source
from mmground.pictures.videos import is_video
from mmground.utils.images import image_size

COUNTS = (
    *("samples", "images", "phrases", "boxes"),
    *("phrases_with_several_boxes", "phrases_without_a_box", "samples_without_a_box", "ignored_boxes"),
)


@dataclass
class Audit:
    """`phrases` counts those that have a box, and `boxes` counts (phrase, box) pairs, ignored ones included."""

    format: str = ""
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    phrase_types: Counter[str] = field(default_factory=Counter)
    images_checked: bool = True
    compared_with: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    class_boxes: Counter[str] = field(default_factory=Counter)
    class_images: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)


def audit(source: Source, others: Mapping[str, ImageList] | None = None, check_images: bool = True) -> Audit:
    """Read everything. Only a file that cannot be parsed is an error.

    Args:
        others: Splits, by name, that should share no image with this one. Those beside it are found unasked.
        check_images: Read each image's header, if the image folder is known.
    """
    report = Audit()
    seen_ids: set[str] = set()
    sizes: dict[str, tuple[int, int] | None] = {}
    orientation = frames.Frames()
    with paused_collector():
        entries = read_entries(source)
        other_splits = _sibling_splits(source) | {name: ImageSet(item) for name, item in (others or {}).items()}
        for entry in entries:
            record = entry.record
            faults: list[tuple[str, str]] = []
            report.images_checked = check_images and source.has_image_folder
            if (path := record["img_path"]) not in sizes:
                sizes[path] = _image_size(path, faults) if report.images_checked else None
                shared = [name for name, images in other_splits.items() if record in images]
                faults += [("shared_image", f"{path} is also in {name}") for name in shared]
            if size := sizes[path]:
                if orientation.of(record) in (frames.STORED, frames.EITHER):
                    faults.append(("turned_image", orientation.fault(record)))
                faults += _settle_size(record, size)
            report.problems += entry_problems(entry, seen_ids)
            report.problems += [Problem(kind, entry.where, record["img_id"], cause) for kind, cause in faults]
            _count(report, entry)
            if source.classes:
                names = [source.classes[item["bbox_label"]] for item in record["instances"]]
                report.class_boxes.update(names)
                report.class_images.update(set(names))
    report.problems += [Problem(kind, where, None, cause) for kind, where, cause in source.doubts]
    report.classes, report.notes = source.classes, source.notes
    if not sizes and not report.problems:
        raise GroundingError(f"{source.path}: there are no samples")
    report.format, report.compared_with, report.counts["images"] = source.format, list(other_splits), len(sizes)
    return report


def _image_size(path: str, faults: list[tuple[str, str]]) -> tuple[int, int] | None:
    try:
        size = image_size(path)
    except GroundingError as error:
        faults.append(("unreadable_image" if os.path.exists(path) else "missing_image", str(error)))
        return None
    if is_video(path):
        cause = "has several pages, and a sample is only its first; `mmground label` writes each page as a frame"
        faults.append(("several_pages", f"{path} {cause}"))
    return size


def _settle_size(record: Record, size: tuple[int, int]) -> list[tuple[str, str]]:
    """Give the record its image's size where it states none, and report a size that disagrees."""
    record["width"], record["height"] = stated = (record["width"] or size[0], record["height"] or size[1])
    if stated == size:
        return []
    cause = f"the size is given as {stated[0]}x{stated[1]}, but {record['img_path']} is {size[0]}x{size[1]}"
    hint = "; boxes must be in the EXIF-rotated frame that a viewer shows" if stated == size[::-1] else ""
    return [("wrong_size", cause + hint)]


def _count(report: Audit, entry: Entry) -> None:
    record, counts = entry.record, report.counts
    boxes_of = Counter(item["bbox_label"] for item in record["instances"])
    counts["samples"] += 1
    counts["phrases"] += len(boxes_of)
    counts["boxes"] += len(record["instances"])
    counts["phrases_with_several_boxes"] += sum(count > 1 for count in boxes_of.values())
    counts["phrases_without_a_box"] += len(record["tokens_positive"]) - len(boxes_of)
    counts["phrases_without_a_box"] += len(record.get("unboxed_phrases", ()))
    counts["samples_without_a_box"] += not boxes_of
    counts["ignored_boxes"] += sum(item["ignore_flag"] for item in record["instances"])
    if "phrase_types" in record:
        report.phrase_types.update(name for label in boxes_of for name in set(record["phrase_types"][label]))


def _sibling_splits(source: Source) -> dict[str, ImageSet]:
    """Flickr30k's other lists, a refer file's other splits, or val.jsonl and test.jsonl beside train.jsonl."""
    if source.format == "refer":
        names = sorted(set(refer.splits_of(pickles.load(source.path), source.path)))
        if source.split is None or source.split not in names:
            return {}
        names = ["train"] if source.split != "train" and "train" in names else names
        others = {f"the split {name}": name for name in names if name != source.split}
        return {label: ImageSet({"ann_file": source.path, "split": name}) for label, name in others.items()}
    listing: Path | None = flickr.split_list(source) if source.format == "flickr30k-entities" else source.path
    if listing is None or listing.stem not in flickr.SPLITS or source.format not in ("flickr30k-entities", "jsonl"):
        return {}
    siblings = [listing.with_stem(name) for name in flickr.SPLITS if name != listing.stem]
    return {str(path): ImageSet(path) for path in siblings if path.is_file()}
