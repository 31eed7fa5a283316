"""Other ways to look at the same records."""

import random
from collections.abc import Iterator

from mmground.errors import GroundingError
from mmground.formats.records import Record, Records, boxes_by_phrase, hull, instance, whole_phrase
from mmground.spans import phrase_text
from mmground.utils.images import image_size

_OF_LISTS = ("benchmark", "category_ids", "class_prompts")  # these hold only for the phrases as they were read


def as_whole_caption(record: Record) -> Record:
    """The whole caption as the one phrase, with every box: a referring expression."""
    distinct = {(*item["bbox"], item["ignore_flag"]): item for item in record["instances"]}
    is_grefcoco = record.get("benchmark") == {"name": "grefcoco"}
    spare = ("phrase_types", "unboxed_phrases", *(() if is_grefcoco else _OF_LISTS))
    viewed = {key: value for key, value in record.items() if key not in spare}
    viewed["tokens_positive"] = [whole_phrase(record["text"])]
    viewed["instances"] = [{**item, "bbox_label": 0} for item in distinct.values()]
    return viewed


def with_merged_boxes(record: Record) -> Record:
    """One box for each phrase: the hull of its boxes. Ignored boxes stay as they are."""
    hulls = [instance(hull(boxes), label) for label, boxes in enumerate(boxes_by_phrase(record)) if boxes]
    return {**record, "instances": hulls + [item for item in record["instances"] if item["ignore_flag"]]}


def phrase_records(record: Record) -> Iterator[Record]:
    """A sample for each phrase that has a box, with the phrase alone as its caption and the id `ID#PHRASE`."""
    for label, boxes in enumerate(boxes_by_phrase(record)):
        if not boxes:
            continue
        text = phrase_text(record["text"], record["tokens_positive"][label])
        viewed = {key: value for key, value in record.items() if key not in ("unboxed_phrases", *_OF_LISTS)}
        if text != record["text"] or len(record["tokens_positive"]) > 1:
            viewed["img_id"] = f"{record['img_id']}#{label}"
        viewed.update(text=text, tokens_positive=[whole_phrase(text)])
        viewed["instances"] = [{**item, "bbox_label": 0} for item in record["instances"] if item["bbox_label"] == label]
        if "phrase_types" in record:
            viewed["phrase_types"] = [record["phrase_types"][label]]
        yield viewed


def with_wrong_images(records: Records, seed: int) -> Iterator[Record]:
    """A control: each image is replaced by another one, and its boxes are scaled to the new size."""
    images: dict[str, tuple[int, int]] = {}
    for record in records:
        if (path := record["img_path"]) not in images:
            images[path] = (
                (record["width"], record["height"]) if record["width"] and record["height"] else image_size(path)
            )
    if len(images) < 2:
        raise GroundingError("shuffle_images needs at least two images")
    ring = random.Random(seed).sample(list(images), len(images))
    other_of = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    for record in records:
        other = other_of[record["img_path"]]
        scale = [new / old for new, old in zip(images[other], images[record["img_path"]], strict=True)] * 2
        for item in record["instances"]:
            item["bbox"] = [value * factor for value, factor in zip(item["bbox"], scale, strict=True)]
        yield {**record, "img_path": other, "width": images[other][0], "height": images[other][1]}
