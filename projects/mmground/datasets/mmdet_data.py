"""Making mmdet's data sets, and its `RandomSamplingNegPos`, give records in our form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from mmdet.datasets import Flickr30kDataset

from mmground.formats.class_lists import class_caption
from mmground.formats.fields import located
from mmground.formats.mmdet_form import read_form
from mmground.formats.records import whole_phrase
from mmground.spans import given_phrases, phrase_text


def read_record(dataset: Any, index: int) -> dict[str, Any]:
    """The `get_data_info` of one of mmdet's data sets, in our form. A record without a text gets the class names."""
    record = type(dataset).get_data_info(dataset, index)
    record.setdefault("img_id", f"{dataset.ann_file}:{index + 1}")  # ODVGDataset has none
    if "text" not in record:
        record["text"] = getattr(dataset, "label_map", None) or dataset.metainfo.get("classes")
    if record["text"] is None:
        return record
    if isinstance(dataset, Flickr30kDataset):  # its own `phrase_ids` do not count a phrase that has no box
        marked = [item["tokens_positive"] for item in dataset.coco.imgToAnns[record["img_id"]]]
        for spans in marked:
            if spans not in record["tokens_positive"]:
                record["tokens_positive"].append(spans)
        record["phrase_ids"] = list(map(record["tokens_positive"].index, marked))
        record.update(width=int(record["width"]), height=int(record["height"]))  # MDETR's files have strings
    instances = record.get("instances", [])
    with located(f"sample {record['img_id']!r}"):
        changes, labels = read_form(record, [item.get("bbox_label", 0) for item in instances])
    record |= changes
    if record.get("tokens_positive") == -1:  # an expression that has no target
        record["tokens_positive"] = [whole_phrase(record["text"])]
    record["instances"] = [{**item, "bbox_label": label} for item, label in zip(instances, labels, strict=True)]
    return record


def class_names(record: dict[str, Any]) -> list[str]:
    """A record's phrases, if its text is a list of them and nothing else."""
    names = [phrase_text(record["text"], spans) for spans in given_phrases(record)]
    return names if class_caption(names)[0] == record["text"] else []


@dataclass(eq=False)
class NegPosAdapter:
    """Runs a `RandomSamplingNegPos` on a class list in our form.

    A caption passes unchanged: mmdet would only lower its case and strip it, without moving the spans.
    """

    step: Any
    changes_pixels = False

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if len(names := class_names(results)) < 2:  # one name may be a referring expression
            return results
        labels = results["gt_bboxes_labels"]
        label_map = {str(label): name for label, name in enumerate(results.get("class_prompts") or names)}
        # In place of the boxes it gets their rows, since it drops boxes without their flags and masks.
        drawn = self.step({"text": label_map, "gt_bboxes": np.arange(len(labels)), "gt_bboxes_labels": labels})
        changes, labels = read_form({**drawn, "dataset_mode": "OD"}, drawn["gt_bboxes_labels"].tolist())
        for key in {"gt_bboxes", "gt_ignore_flags", "gt_masks"} & results.keys():
            results[key] = results[key][drawn["gt_bboxes"]]
        if "class_prompts" in results:
            results["class_prompts"] = class_names(changes)
        results.pop("phrase_types", None)
        return {**results, **changes, "gt_bboxes_labels": np.array(labels, np.int64)}
