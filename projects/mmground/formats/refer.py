"""The refer toolkit's RefCOCO, RefCOCO+, RefCOCOg and ReferItGame: `refs(NAME).p` beside `instances.json`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields
from mmground.formats.records import Entry, Source, make_record, whole_phrase


def refs_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("refs(*).p"))


def splits_of(refs: Sequence[Any], path: Path) -> list[str]:
    splits = []
    for position, ref in enumerate(refs):
        with fields.located(f"{path}, ref {position}"):
            splits.append(fields.as_text(fields.required(ref, "split"), '"split"'))
    return splits


def instances_beside(source: Source) -> coco_json.Document:
    if not (path := source.path.with_name("instances.json")).is_file():
        raise GroundingError(f"{source.path}: the boxes are in instances.json, which is not beside this file")
    return coco_json.load(path, source.with_masks)


def text_of(sentence: Any) -> str:
    text = fields.as_object(sentence, "a sentence").get("sent") or fields.required(sentence, "raw")
    return fields.as_caption(text, "the sentence")


def read(source: Source, refs: Sequence[Any]) -> Iterator[Entry]:
    """One record for each sentence, under its `sent_id`, with the toolkit's tokenised `sent` as the caption."""
    splits = splits_of(refs, source.path)
    wanted = _wanted_splits(source, sorted(set(splits)))
    home = source.path.parent
    targets = {
        fields.id_key(annotation.id): (image, annotation)
        for _, _, image, annotations in instances_beside(source).annotated_images()
        for annotation in annotations
    }
    is_coco = any(str(image.get("file_name")).startswith("COCO_") for image, _ in targets.values())
    usual = "images/mscoco/images/train2014" if is_coco else "images/saiapr_tc-12"
    folder = source.image_folder(home.parent / usual, *([home.parent / "train2014"] if is_coco else []))
    for position, ref in enumerate(refs):
        if splits[position] in wanted:
            where = f"{source.path}, ref {position}"
            with fields.located(where):
                entries = list(_entries(where, ref, targets, folder))
            for entry in entries if len(wanted) > 1 and source.split == "test" else ():
                entry.record["dataset_name"] = splits[position]  # testA and testB are scored apart
            yield from entries


def _entries(
    where: str, ref: dict[str, Any], targets: dict[str, tuple[dict[str, Any], coco_json.Annotation]], folder: str
) -> Iterator[Entry]:
    ann_id = fields.as_id(fields.required(ref, "ann_id"), '"ann_id"')
    if str(ann_id) not in targets:
        raise GroundingError(f"instances.json has no annotation {ann_id!r}")
    image, annotation = targets[str(ann_id)]
    path, size = os.path.join(folder, coco_json.file_name(image)), coco_json.image_size(image)
    mask = annotation.mask(size)
    for sentence in fields.as_list(fields.required(ref, "sentences"), '"sentences"'):
        sent_id = fields.as_id(fields.required(sentence, "sent_id"), '"sent_id"')
        text, ids = text_of(sentence), {"source_image_id": image["id"], "sentence_id": sent_id}
        record = make_record(sent_id, path, size, text, [whole_phrase(text)], [[annotation.box()]], **ids)
        record["instances"][0].update({"mask": mask} if mask else {})
        yield Entry(where, record)


def _wanted_splits(source: Source, known: list[str]) -> list[str]:
    source.splits = tuple(known)
    if source.split in ("testA", "testB", "testC"):  # a ref may be in two of them, as "testAB"
        if parts := [name for name in known if name.startswith("test") and source.split[-1] in name]:
            return parts
    elif source.split in known:
        return [str(source.split)]
    if source.split == "test" and (parts := [name for name in known if name.startswith("test")]):
        return parts
    return [str(source.choose_split(known))]
