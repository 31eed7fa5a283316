"""Pseudo-labels: the frozen detector's logits and boxes for the training photographs. This fills the feature cache."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.config import Config
from torch import Tensor
from tqdm import tqdm

from mmground.engine.feature_cache import with_feature_cache
from mmground.formats.jsonl import relative_image
from mmground.formats.records import Record
from mmground.formats.text_files import write_json_lines
from mmground.utils.configs import config_scope
from training_texts.caption_generation import NOUNS, Photograph


def photographs(
    model: Any, cfg: Config, dataset: dict[str, Any], captions: Mapping[str, Sequence[Record]]
) -> Iterator[tuple[dict[str, Any], Photograph, Tensor]]:
    """For each path in `captions`: its fields in the `dataset`'s file, what is known of it, and its (D, S) keys."""
    out = Path(dataset["ann_file"])
    images = {path: relative_image({"img_path": path}, out.parent) for path in captions}
    listing = out.with_suffix(".photographs")
    write_json_lines(listing, ({"image": image, "text": "a photograph"} for image in images.values()))
    with config_scope(cfg):
        stored = with_feature_cache({"dataset": {**dataset, "ann_file": listing}}, model, cfg)["dataset"]
    listing.unlink()
    vectors = model.text_neck.vectors_of(NOUNS).cpu()
    for row, (path, image) in enumerate(tqdm(images.items(), f"Writing {out}", unit=" photographs")):
        sample = stored[row]["data_samples"]
        keys, boxes = (level.flatten(1).float() for level in sample.stored_features.maps[1:])
        size = sample.ori_shape[::-1]
        corners = bbox_cxcywh_to_xyxy(boxes.T).clamp(0, 1) * torch.tensor(size * 2)
        photograph = Photograph(size, captions[path], (vectors @ keys).numpy(), corners.numpy())
        yield {"image": image, "width": size[0], "height": size[1]}, photograph, keys
