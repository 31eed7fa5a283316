"""Sampling the classes of each training step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmground.formats.class_lists import class_caption
from mmground.spans import phrase_text


@TRANSFORMS.register_module()
@dataclass(eq=False)
class SampleClasses(BaseTransform):
    """Shuffle a class list and keep at most `num_absent` classes that have no box.

    It goes before `LoadAnnotations`, and unlike any other transform it renumbers the phrases.
    It changes `text`, `tokens_positive`, `instances`, `class_prompts` and `phrase_types`.
    """

    num_absent: int = 16
    changes_pixels = False

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        present = {item["bbox_label"] for item in results["instances"]}
        order = np.random.permutation(len(results["tokens_positive"])).tolist()
        dropped = set([label for label in order if label not in present][self.num_absent :])
        place = {label: row for row, label in enumerate(label for label in order if label not in dropped)}
        text, phrases = class_caption(
            [phrase_text(results["text"], results["tokens_positive"][label]) for label in place]
        )
        results["instances"] = [{**item, "bbox_label": place[item["bbox_label"]]} for item in results["instances"]]
        for key in {"class_prompts", "phrase_types"} & results.keys():
            results[key] = [results[key][label] for label in place]
        return {**results, "text": text, "tokens_positive": phrases}
