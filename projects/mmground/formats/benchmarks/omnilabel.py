"""OmniLabel (Schulter et al., 2023): each image has its own list of categories and of descriptions."""

import os
from collections import defaultdict
from collections.abc import Iterator

from mmground.formats import coco_json, fields
from mmground.formats.benchmarks.common import listed_record
from mmground.formats.records import Entry, Source, check_counts


def read(source: Source, document: coco_json.Document) -> Iterator[Entry]:
    """A box gives an instance for each of its descriptions that is in the image's list."""
    texts, kinds, lists = {}, {}, defaultdict(list)
    for position, description in enumerate(document.descriptions):
        with fields.located(f"{source.path}, descriptions[{position}]"):
            key = str(fields.as_id(fields.required(description, "id"), '"id"'))
            texts[key] = fields.as_caption(fields.required(description, "text"), '"text"')
            is_description = fields.required(fields.required(description, "anno_info"), "type") == "object_description"
            kinds[key] = "descr" if is_description else "categ"
            for image_id in fields.as_list(fields.required(description, "image_ids"), '"image_ids"'):
                lists[fields.id_key(image_id)].append(key)
    folder = source.image_folder(source.path.parent / "images", source.path.parent)
    for where, img_id, image, annotations in document.annotated_images():
        with fields.located(f"{where} (sample {img_id!r})"):
            prompts = {key: texts[key] for key in lists.pop(str(img_id), ())}
            path, size = os.path.join(folder, coco_json.file_name(image)), coco_json.image_size(image)
            record = listed_record(img_id, path, size, prompts, name="omnilabel", kinds=[kinds[key] for key in prompts])
            label_of = {key: label for label, key in enumerate(prompts)}
            for annotation in annotations:
                keys = fields.as_list(annotation.description_ids, f'"description_ids" of annotation {annotation.id!r}')
                labels = [label_of[key] for key in map(fields.id_key, keys) if key in label_of]
                record["instances"] += map(annotation.instance, labels)
            check_counts(record)
        yield Entry(where, record)
