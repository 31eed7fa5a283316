"""From data in any formats to the train and the val records of a fine-tune. A test split is never read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from mmground.errors import GroundingError, counted
from mmground.formats import jsonl, read_records
from mmground.formats.class_data import check_images, classes_of, first_spellings, names_of, with_classes
from mmground.formats.exclusion import ImageSet
from mmground.formats.records import ImageFolders, Record, Records
from mmground.formats.split_names import SplitNeeded, split_kind
from mmground.formats.text_files import write_json_lines
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.labeling.splitting import classes_shown
from mmground.toolkit.labeling.stratification import TRAIN, VAL_SHARE, stratified_split
from mmground.toolkit.model_zoo.folders import History
from mmground.utils.files import PathLike
from mmground.utils.images import image_digest

FEWEST_TO_SPARE = 100  # images; of fewer, a model that can be cross-validated trains on all


@dataclass
class Splits:
    """The train and val records. One that `is_loose` comes from data with no val split, so `hold_out` may move it."""

    train: list[Record]
    val: list[Record]
    classes: tuple[str, ...]  # none for captions
    notes: list[str]

    @property
    def most_boxes(self) -> int:
        """The most boxes of one text: a class in an image, or a caption."""
        items = ((row, item) for row, record in enumerate(self.train) for item in record["instances"])
        return max(Counter((row, item["bbox_label"] if self.classes else 0) for row, item in items).values())

    def write(self, folder: Path) -> None:
        for name, records in (("train", self.train), ("val", self.val)):
            flag = {"class_list": True} if self.classes else {}
            if records:
                write_json_lines(folder / f"{name}.jsonl", (jsonl.to_line(each, folder) | flag for each in records))

    def hold_out(self, history: History, seed: int, needs_val: bool) -> None:
        """Move a fifth of the loose images to val. An image keeps the split that it had for the base model."""
        shown = classes_shown((record for record in self.train if record["is_loose"]), bool(self.classes))
        if not shown:
            return
        sides = history.sides()
        pinned = {path: side for path in shown if (side := sides.get(History.mark(image_digest(path))))}
        if not needs_val and len(shown) < FEWEST_TO_SPARE:
            groups = image_groups(shown, 2)
            held = {groups[path] for path, side in pinned.items() if side != TRAIN}
            held -= {groups[path] for path, side in pinned.items() if side == TRAIN}
            split_of = {path: "val" if groups[path] in held and held != {*groups.values()} else TRAIN for path in shown}
        else:
            split_of = stratified_split(shown, {"val": VAL_SHARE}, seed, pinned, exact=False)
            if needs_val and not self.val and "val" not in split_of.values():
                self.notes.append("the base model was trained on these images, so its scores on val are too high")
                split_of = stratified_split(shown, {"val": VAL_SHARE}, seed, exact=False)
        held = {path for path, side in split_of.items() if side == "val"}
        self.val += [record for record in self.train if record["img_path"] in held]
        self.train = [record for record in self.train if record["img_path"] not in held]
        if held:
            self.notes.append(f"val is {len(held):,} of the {counted(len(shown), 'image')} that had no val split")

    def check_boxes(self, where: object, needs_val: bool) -> None:
        for name, records in (("train", self.train), ("val", self.val))[: 1 + needs_val]:
            if not any(record["instances"] for record in records):
                raise GroundingError(f"{where}: the {name} split has no box")
        marked = {self.classes[item["bbox_label"]] for r in self.train if self.classes for item in r["instances"]}
        if unseen := sorted(set(self.classes) - marked):
            fate = "the model learns that they are absent" if needs_val else "they stay as they are"
            self.notes.append(f"train has no box of these classes, so {fate}: {', '.join(unseen)}")
        if needs_val and self.classes and any(len(record["labelled"]) < len(self.classes) for record in self.train):
            self.notes.append("the data sets have different classes; this model takes an unlabelled one to be absent")


def _read_train(data: PathLike, split: str | None, images: ImageFolders) -> tuple[Records, str | None]:
    """The training data, and the name of the validation split beside it."""
    try:
        records = read_records(data, split, images)
        names = records.source.splits if records.source else ()
        is_held_out = split is None and any(split_kind(name) in ("val", "test") for name in names)
    except SplitNeeded as error:
        names, is_held_out = tuple(error.names), True
    if is_held_out:
        train = [name for name in names if split_kind(name) == "train"] or [n for n in names if n == "trainval"]
        if split is None and len(train) == 1:
            return _read_train(data, train[0], images)
        raise GroundingError(f"{data}: it has the splits {', '.join(names)}; name the one to train on with --split")
    has_val = (split_kind(split or "") or split) not in ("val", "trainval", "all")
    return records, next((name for name in names if has_val and split_kind(name) == "val"), None)


def _read_val(val: PathLike, images: ImageFolders) -> Records:
    try:
        return read_records(val, None, images)
    except SplitNeeded:
        return read_records(val, "val", images)


def _refuse_shared(train: list[Record], val: list[Record], where: object) -> None:
    """Raise if val has an image of train, by its name or as a copy."""
    seen, paths, shared = ImageSet(), {}, []
    for record in {record["img_path"]: record for record in train}.values() if val else ():
        seen.add_record(record)
        paths[image_digest(record["img_path"])] = record["img_path"]
    for path, record in sorted({record["img_path"]: record for record in val}.items()):
        if twin := paths.get(image_digest(path)):
            shared.append(path if path == twin else f"{path}, which is a copy of {twin}")
        elif record in seen:
            shared.append(path)
    if shared:
        count = counted(len(shared), "image is", "images are")
        raise GroundingError(f"{where}: {count} in both train and val, such as {shared[0]}; keep each in one")


def _merged(parts: Sequence[tuple[list[Record], list[Record]]], has_classes: bool) -> tuple[list[Record], list[Record]]:
    """The train and the val records of several data sets. An image that several have stays in its first split.

    Its later labels of a class, or of a caption, take the place of the earlier ones.
    """
    if len(parts) == 1:
        return parts[0]
    sides: dict[str, tuple[int, Record]] = {}
    kept: dict[tuple[str, str], list[Record]] = {}
    for number, part in enumerate(parts, 1):
        added: dict[tuple[str, str], list[Record]] = {}
        for side, record in ((side, record) for side, records in enumerate(part) for record in records):
            first = sides.setdefault(digest := image_digest(record["img_path"]), (side, record))[1]
            record = {**record, "img_id": f"{number}/{record['img_id']}", "is_loose": first["is_loose"]}
            for earlier in kept.get((digest, record["text"]), [])[-1:] if has_classes else ():
                names = names_of(record)
                others = [item for item in earlier["instances"] if names[item["bbox_label"]] not in record["labelled"]]
                record.update(instances=record["instances"] + others, labelled=record["labelled"] | earlier["labelled"])
            added.setdefault((digest, record["text"]), []).append(record)
        kept |= added
    train, val = ([r for (digest, _), same in kept.items() if sides[digest][0] == n for r in same] for n in (0, 1))
    return train, val


def read_splits(
    data: Sequence[PathLike],
    val: PathLike | None = None,
    split: str | None = None,
    images: Sequence[ImageFolders] = (None,),
    known: Iterable[str] = (),
) -> Splits:
    """The data sets merged by class name, each with its own train and val splits where it has them.

    `images` has one folder for all, or one for each. A class is spelt as among the `known` ones.
    """
    parts: list[tuple[PathLike, Records, Records | None]] = []
    for path, folder in zip(data, chain(images, repeat(images[0])), strict=False):
        records, its_val = _read_train(path, split, folder)
        parts.append((path, records, read_records(path, its_val, folder) if its_val and val is None else None))
    given = [] if val is None else [(val, _read_val(val, images[-1]))]
    every = [(path, each) for path, *pair in parts for each in pair if each] + given
    lists = [classes_of(records) for _, records in every]
    if any(lists) and not all(lists):
        first, second = (every[[bool(names) for names in lists].index(kind)][0] for kind in (True, False))
        raise GroundingError(f"{first} and {second}: one has classes and the other has captions")
    spelt = first_spellings([known, *lists])
    classes = tuple(dict.fromkeys(spelt[name] for names in lists for name in names))

    def as_one(records: Records | None, is_loose: bool = False) -> list[Record]:
        relabelled = with_classes(records or (), classes, spelt) if classes else records or ()
        return [{**record, "is_loose": is_loose} for record in relabelled]

    pairs = [(as_one(records, its_val is None and val is None), as_one(its_val)) for _, records, its_val in parts]
    check_images([record for _, records in every for record in records])
    for (path, *_), pair in zip(parts, pairs, strict=True):
        _refuse_shared(*pair, path)
    train, held_out = _merged(pairs, bool(classes))
    for path, records in given:
        _refuse_shared(train, held_out := as_one(records), path)
    return Splits(train, held_out, classes, [note for _, records in every for note in records.notes])
