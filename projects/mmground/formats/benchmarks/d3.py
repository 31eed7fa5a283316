"""D³, the Description Detection Dataset (Xie et al., 2023): a folder with d3_pkl/, d3_json/ and d3_images/."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields, pickles
from mmground.formats.benchmarks.common import listed_record
from mmground.formats.records import Entry, Source, check_counts

SETTINGS = ("intra", "inter")


def is_d3(folder: Path) -> bool:
    return (folder / "d3_pkl").is_dir() or (folder / "d3_json").is_dir()


def read(source: Source) -> Iterator[Entry]:
    """An image's prompts are the descriptions of its group, or with the split "inter" all descriptions.

    The boxes are those of the JSON files, which the authors' scorer reads. There a box whose description is not a
    prompt of its image counts as missed, so `unasked` keeps the number of such boxes.
    """
    source.splits, home = SETTINGS, source.path
    is_inter = source.split is not None and source.choose_split(SETTINGS) == "inter"
    sentences, images, groups = (_table(home / f"d3_pkl/{name}.pkl") for name in ("sentences", "images", "groups"))
    with fields.located(str(home / "d3_pkl/sentences.pkl")):
        captions = {key: fields.required(sentence, "raw_sent") for key, sentence in sentences.items()}
        texts = {key: fields.as_caption(caption, '"raw_sent"') for key, caption in captions.items()}
    parts = {part: _boxed_ids(home, part) for part in ("PRES", "ABS")}
    part_of = {key: part for part, keys in parts.items() for key in keys}
    folder = source.image_folder(home / "d3_images")
    for where, img_id, image, annotations in _annotations(home, "FULL").annotated_images():
        with fields.located(f"{where} (sample {img_id!r})"):
            prompts = texts if is_inter else _of_group(str(img_id), images, groups, texts)
            keyed = [(fields.id_key(annotation.category_id), annotation) for annotation in annotations]
            missed = Counter(key for key, annotation in keyed if key not in prompts and not annotation.is_crowd())
            path, size = os.path.join(folder, coco_json.file_name(image)), coco_json.image_size(image)
            image_parts = {key: part_of.get(key) for key in (*prompts, *missed)}
            record = listed_record(img_id, path, size, prompts, name="d3", parts=image_parts, unasked=dict(missed))
            label_of = {key: label for label, key in enumerate(prompts)}
            record["instances"] = [item.instance(label_of[key]) for key, item in keyed if key in prompts]
            check_counts(record)
        yield Entry(where, record)


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise GroundingError(f"{path}: D³ needs this file; unpack both d3_pkl and d3_json into its folder")
    return path


def _table(path: Path) -> dict[str, Any]:
    content = pickles.load(_existing(path))
    with fields.located(str(path)):
        return {fields.id_key(key): value for key, value in fields.as_object(content, "the content").items()}


def _annotations(home: Path, part: str) -> coco_json.Document:
    return coco_json.load(_existing(home / f"d3_json/d3_{part.lower()}_annotations.json"))


def _boxed_ids(home: Path, part: str) -> set[str]:
    return {fields.id_key(annotation.category_id) for annotation in _annotations(home, part).annotations}


def _of_group(
    img_id: str, images: Mapping[str, Any], groups: Mapping[str, Any], texts: dict[str, str]
) -> dict[str, str]:
    try:
        group = groups[fields.id_key(fields.required(images[img_id], "group_id"))]
        keys = map(fields.id_key, fields.as_list(fields.required(group, "inner_sent_id"), '"inner_sent_id"'))
        return {key: texts[key] for key in keys}
    except KeyError as error:
        raise GroundingError(f"d3_pkl lacks this image, its group or one of its descriptions: the id {error}") from None
