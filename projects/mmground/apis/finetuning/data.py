"""From data in any format to a train and a val file of the project's own. A test split is never read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmground.errors import GroundingError
from mmground.formats import Record, Records, flickr, jsonl, read_records
from mmground.formats.class_lists import class_caption
from mmground.formats.exclusion import ImageSet
from mmground.formats.labelling.recognise import own_splits
from mmground.formats.labelling.voc import split_lists
from mmground.formats.records import ImageFolders, PathLike
from mmground.formats.splitting import assign_splits
from mmground.formats.text_files import write_json_lines
from mmground.images import check_stated_size, image_size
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


def _splits_of(path: Path) -> list[str]:
    if not path.exists():
        return []  # reading it says so
    if path.is_dir() and (
        named := [
            name
            for name in flickr.SPLITS
            if (path / f"{name}.{'txt' if flickr.is_flickr(path) else 'jsonl'}").is_file()
        ]
    ):
        return named
    found = own_splits(path)
    return [*found, "trainval"] if path.is_dir() and "trainval" in split_lists(path) else found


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
    own = _splits_of(Path(data))
    split = split or next((name for name in ("train", "trainval") if name in own), None)
    if own and split is None:
        raise GroundingError(
            f"{data}: it has the splits {', '.join(own)} but no train; name the one to train on with --split"
        )
    parts = [read_records(data, split, images)]
    if val is not None:
        parts.append(read_records(val, "val" if "val" in _splits_of(Path(val)) else None, images))
    elif "val" in own and split not in ("val", "trainval"):
        parts.append(read_records(data, "val", images))
    notes, lists = [note for part in parts for note in part.notes], [_classes_of(part) for part in parts]
    if any(lists) and not all(lists):
        raise GroundingError(f"{data} and {val}: one has classes and the other has captions")
    classes = tuple(dict.fromkeys(name for names in lists for name in names))
    train, *held_out = (_with_classes(part, classes) if classes else list(part) for part in parts)
    if held_out:
        seen, count = ImageSet(), len(train)
        for record in held_out[0]:
            seen.add_record(record)
        train = [record for record in train if record not in seen]
        notes += [f"{count - len(train):,} samples of train are left out, since their images are in val"] * (
            len(train) < count
        )
    else:
        names = assign_splits(parts[0], {"val": VAL_SHARE}, seed)
        train, *held_out = (
            [r for r, own in zip(train, names, strict=True) if own == name] for name in ("train", "val")
        )
        notes.append(f"{data} has no val split, so {VAL_SHARE:.0%} of its images are held out as one")
    for name, records in (("train", train), ("val", held_out[0])):
        if not any(record["instances"] for record in records):
            raise GroundingError(f"{data}: the {name} split has no box")
        for path, size in {record["img_path"]: (record["width"], record["height"]) for record in records}.items():
            check_stated_size(size, *image_size(path), path)
    if unseen := sorted(
        set(classes) - {classes[item["bbox_label"]] for r in train if classes for item in r["instances"]}
    ):
        notes.append(
            f"train has no box of these classes, so the model learns that they are absent: {', '.join(unseen)}"
        )
    return Splits(train, held_out[0], classes, notes)
