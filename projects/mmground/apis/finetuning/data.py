"""From data in any format to a train and a val file of the project's own. A test split is never read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmground.errors import GroundingError
from mmground.files import PathLike
from mmground.formats import frames, jsonl, read_records
from mmground.formats.class_lists import class_caption
from mmground.formats.exclusion import ImageSet
from mmground.formats.records import ImageFolders, Record, Records
from mmground.formats.split_names import SplitNeeded, split_kind
from mmground.formats.splitting import assign_splits
from mmground.formats.text_files import write_json_lines
from mmground.images import check_stated_size, image_digest, image_size
from mmground.spans import phrase_text

VAL_SHARE = 0.2


@dataclass
class Splits:
    train: list[Record]
    val: list[Record]
    classes: tuple[str, ...]  # none for captions
    notes: list[str]

    @property
    def most_boxes(self) -> int:
        """Of one text: a class in an image, or a caption."""
        keys = (
            (row, item["bbox_label"] * bool(self.classes))
            for row, record in enumerate(self.train)
            for item in record["instances"]
        )
        return max(Counter(keys).values())

    def write(self, folder: Path) -> None:
        for name, records in (("train", self.train), ("val", self.val)):
            flag = {"class_list": True} if self.classes else {}
            write_json_lines(folder / f"{name}.jsonl", (jsonl.to_line(record, folder) | flag for record in records))


def _read_train(data: PathLike, split: str | None, images: ImageFolders) -> tuple[Records, str | None]:
    """The training data, and the name of the validation split beside it."""
    try:
        records = read_records(data, split, images)
        names = records.source.splits if records.source else ()
        is_held_out = split is None and any(split_kind(name) in ("val", "test") for name in names)
    except SplitNeeded as error:
        names, is_held_out = tuple(error.names), True
        own = [name for name in names if split_kind(name) == "train"] or [name for name in names if name == "trainval"]
        if split is None and len(own) == 1:
            return _read_train(data, own[0], images)
    if is_held_out:
        raise GroundingError(f"{data}: it has the splits {', '.join(names)}; name the one to train on with --split")
    has_val = (split_kind(split or "") or split) not in ("val", "trainval", "all")
    return records, next((name for name in names if has_val and split_kind(name) == "val"), None)


def _read_val(val: PathLike, images: ImageFolders) -> Records:
    try:
        return read_records(val, None, images)
    except SplitNeeded:
        return read_records(val, "val", images)


def _shared_images(train: Iterable[Record], val: Iterable[Record]) -> dict[str, str]:
    """The images of val that train has too, by their name or as a copy, each with its path in train."""
    seen, paths = ImageSet(), {}
    for record in {record["img_path"]: record for record in train}.values():
        seen.add_record(record)
        paths[image_digest(record["img_path"])] = record["img_path"]
    found = {
        path: paths.get(image_digest(path)) or path * (record in seen)
        for path, record in {record["img_path"]: record for record in val}.items()
    }
    return {path: twin for path, twin in found.items() if twin}


def _check_images(records: list[Record]) -> None:
    """Boxes that fit both frames of a turned photograph are trusted only where other boxes show the right frame."""
    for path, size in {record["img_path"]: (record["width"], record["height"]) for record in records}.items():
        check_stated_size(size, *image_size(path), path)
    judge = frames.Frames()
    example_of = {judge.of(record): record for record in reversed(records)}
    if frames.EITHER in example_of and frames.SHOWN not in example_of:
        raise GroundingError(judge.fault(example_of[frames.EITHER]))


def _names(record: Record) -> list[str]:
    return [phrase_text(record["text"], spans) for spans in record["tokens_positive"]]


def _classes_of(records: Records) -> tuple[str, ...]:
    """Those of class data, or of captions that are all one list of names."""
    if records.source and records.source.classes:
        return records.source.classes
    names = _names(records[0])
    caption = class_caption(names)[0]
    is_list = len(set(names)) == len(names) > 1 and all(
        r["text"].rstrip(" .").replace(" .", ".") == caption and _names(r) == names for r in records
    )
    return tuple(names) if is_list else ()


def _with_classes(records: Iterable[Record], classes: tuple[str, ...]) -> list[Record]:
    (text, phrases), label_of = class_caption(classes), {name: label for label, name in enumerate(classes)}
    renamed = []
    for record in records:
        names = _names(record)
        instances = [{**item, "bbox_label": label_of[names[item["bbox_label"]]]} for item in record["instances"]]
        record.pop("phrase_types", None)
        renamed.append({**record, "text": text, "tokens_positive": phrases, "instances": instances})
    return renamed


def read_splits(data: PathLike, val: PathLike | None, split: str | None, images: ImageFolders, seed: int) -> Splits:
    """The data's own train and val splits where it has them; else val is a fifth of the images."""
    first, own_val = _read_train(data, split, images)
    parts = [first]
    if val is not None:
        parts.append(_read_val(val, images))
    elif own_val:
        parts.append(read_records(data, own_val, images))
    notes, lists = [note for part in parts for note in part.notes], [_classes_of(part) for part in parts]
    if any(lists) and not all(lists):
        raise GroundingError(f"{data} and {val}: one has classes and the other has captions")
    classes = tuple(dict.fromkeys(name for names in lists for name in names))
    train, *held_out = (_with_classes(part, classes) if classes else list(part) for part in parts)
    _check_images([record for part in (train, *held_out) for record in part])
    if not held_out:
        names = assign_splits(parts[0], {"val": VAL_SHARE}, seed)
        train, *held_out = (
            [r for r, own in zip(train, names, strict=True) if own == name] for name in ("train", "val")
        )
        notes.append(f"{data} has no val split, so {VAL_SHARE:.0%} of its images are held out as one")
    elif shared := _shared_images(train, held_out[0]):
        path, twin = min(shared.items())
        example = path if path == twin else f"{path}, which is a copy of {twin}"
        raise GroundingError(
            f"{val or data}: {len(shared):,} images are in both train and val, such as {example}; keep each in one"
        )
    for name, records in (("train", train), ("val", held_out[0])):
        if not any(record["instances"] for record in records):
            raise GroundingError(f"{data}: the {name} split has no box")
    if unseen := sorted(
        set(classes) - {classes[item["bbox_label"]] for r in train if classes for item in r["instances"]}
    ):
        notes.append(
            f"train has no box of these classes, so the model learns that they are absent: {', '.join(unseen)}"
        )
    return Splits(train, held_out[0], classes, notes)
