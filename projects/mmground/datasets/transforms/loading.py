"""The first and the last step of every pipeline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import TRANSFORMS

from mmground.formats.fields import located
from mmground.utils.images import check_stated_size, read_rgb

META_KEYS = (
    *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "pad_offset", "flip", "flip_direction"),
    *("text", "tokens_positive", "custom_entities", "class_prompts", "phrase_types"),
    *("source_image_id", "sentence_id", "dataset_name", "record"),
)


@TRANSFORMS.register_module()
class LoadGroundingImage(BaseTransform):
    """Read `img_path` upright into a BGR `img`, and set `img_shape` and `ori_shape`. An existing `img` is kept."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        with located(f"sample {results.get('img_id')!r}"):
            if results.get("img") is None:
                results["img"] = np.ascontiguousarray(read_rgb(results["img_path"])[..., ::-1])
            height, width = shape = results["img"].shape[:2]
            check_stated_size((results.get("width"), results.get("height")), width, height, results.get("img_path"))
        results["img_shape"] = results["ori_shape"] = shape
        return results


@TRANSFORMS.register_module()
class PackGroundingInputs(PackDetInputs):
    """`PackDetInputs` that keeps the caption, its phrases and `extra_keys`."""

    def __init__(self, extra_keys: Sequence[str] = ()) -> None:
        super().__init__(meta_keys=(*META_KEYS, *extra_keys))
