"""gRefCOCO (Liu et al., 2023): `grefs(unc).json` beside `instances.json`. An expression has any number of targets."""

import itertools
import os
from collections.abc import Iterator

from mmground.errors import GroundingError
from mmground.formats import coco_json, fields, refer
from mmground.formats.records import Entry, Source, make_record, whole_phrase
from mmground.formats.text_files import json_document

BENCHMARK = {"name": "grefcoco"}
NO_TARGET = "-1"  # as an `ann_id` here, and as a `category_id` in the files that its authors convert for MDETR


def read(source: Source) -> Iterator[Entry]:
    """A record for each sentence, numbered from 0 in its split. A crowd is a target like any other."""
    refs, home = json_document(source.path), source.path.parent
    splits = refer.splits_of(refs, source.path)
    wanted, count = source.choose_split(sorted(set(splits))), itertools.count()
    groups = list(refer.instances_beside(source).annotated_images())
    images = {str(img_id): image for _, img_id, image, _ in groups}
    targets = {fields.id_key(item.id): item for *_, annotations in groups for item in annotations}
    folder = source.image_folder(home.parent / "train2014", home.parent / "coco/train2014", home / "train2014")
    for position, ref in enumerate(refs):
        if splits[position] != wanted:
            continue
        with fields.located(where := f"{source.path}, ref {position}"):
            ids = fields.required(ref, "ann_id")
            keys = [key for key in map(fields.id_key, ids if isinstance(ids, list) else [ids]) if key != NO_TARGET]
            if unknown := [key for key in keys if key not in targets]:
                raise GroundingError(f"instances.json has no annotation {unknown[0]}")
            if (image := images.get(fields.id_key(fields.required(ref, "image_id")))) is None:
                raise GroundingError(f"instances.json has no image {ref['image_id']!r}")
            place = os.path.join(folder, coco_json.file_name(image)), coco_json.image_size(image)
            boxes = [targets[key].box() for key in keys]
            tags = {"source_image_id": image["id"], "benchmark": BENCHMARK}
            texts = map(refer.text_of, fields.as_list(fields.required(ref, "sentences"), '"sentences"'))
            records = [make_record(next(count), *place, text, [whole_phrase(text)], [boxes], **tags) for text in texts]
        yield from (Entry(where, record) for record in records)
