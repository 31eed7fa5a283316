"""Labelled images as cached feature maps, which a `ClassLearner` fits on and predicts from."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor

from mmground.decoding.predictions import kept_class_boxes
from mmground.engine.feature_cache import eviction as bound
from mmground.engine.feature_cache.fill import fill
from mmground.engine.feature_cache.store import FeatureStore, encoder_key
from mmground.errors import GroundingError
from mmground.formats.class_data import names_of
from mmground.formats.predictions import Predictions
from mmground.formats.records import Record
from mmground.models.learning import ClassLearner, Example
from mmground.spans import phrase_text
from mmground.toolkit.inference.postprocessing.merging import with_nms
from mmground.toolkit.inference.postprocessing.tile_merger import (
    TileMerger,
    Window,
    windows,
)
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.utils.cache import cache_folder
from mmground.utils.configs import image_transforms
from mmground.utils.images import decoder_version, image_digest, image_size, read_rgb

Views = dict[Window, Example]  # of one image: the whole of it, then its tiles
_WHOLE = 0.95  # of an object's area: with less of it in a tile, it is ignored there


@contextmanager
def stored_examples(learner: ClassLearner, model: Any, cfg: Config, records: Sequence[Record]) -> Iterator[list[Views]]:
    """Each record's views, by the config's `tile`. Those that the feature cache lacks are encoded first."""
    root, prepare = cache_folder("features"), ImagePreprocessor(cfg, model)
    recipe = [image_transforms(cfg), cfg.model.get("data_preprocessor")]
    store = FeatureStore(root / f"image-{encoder_key(learner.encoder, recipe)}")
    keys = [_view_keys(record["img_path"], cfg.get("tile", 0)) for record in records]
    device, pixels_of = next(model.parameters()).device, lru_cache(1)(read_rgb)

    def encode(jobs: list[tuple[str, tuple[str, Window]]]) -> None:
        for key, (path, (left, top, right, bottom)) in jobs:
            image = prepare(pixels_of(path)[top:bottom, left:right], path)
            (height, width), (across, down) = image.metainfo["ori_shape"], image.metainfo.get("scale_factor", (1, 1))
            if (round(height * down), round(width * across)) != image.pixels.shape[2:]:
                raise GroundingError("classes are fitted only on a model whose test pipeline neither pads nor crops")
            store.write(key, [level[0].permute(1, 2, 0) for level in learner.encoder(image.pixels)], path)

    def maps(key: str) -> tuple[Tensor, ...]:
        return tuple(level.to(device).float().permute(2, 0, 1)[None] for level in store.read(key))

    with ExitStack() as stack:
        stack.callback(bound.lease(root))
        pairs = list(zip(records, keys, strict=True))
        jobs = {key: (record["img_path"], window) for record, views in pairs for window, key in views.items()}
        fill(store, jobs, encode, 1, "image")
        bound.trim(root, bound.MAX_GB)
        yield [{view: _example(r, view, partial(maps, key)) for view, key in views.items()} for r, views in pairs]


def _view_keys(path: str, tile: int) -> dict[Window, str]:
    digest, (width, height) = image_digest(path) + decoder_version(path), image_size(path)
    names = {(0, 0, width, height): digest} | {view: f"{digest} {view}" for view in windows(width, height, tile, path)}
    return {view: hashlib.sha256(name.encode()).hexdigest()[:32] for view, name in names.items()}


def _example(record: Record, view: Window, maps: Any) -> Example:
    items, corners = record["instances"], torch.tensor(view).reshape(2, 2)
    in_image = torch.tensor([item["bbox"] for item in items]).reshape(-1, 2, 2).float().clamp(min=0)
    in_image = in_image.minimum(torch.tensor(image_size(record["img_path"])))
    in_view = in_image.clamp(corners[0], corners[1])
    areas, shown = ((boxes[:, 1] - boxes[:, 0]).clamp(min=0).prod(1) for boxes in (in_image, in_view))
    is_crowd = torch.tensor([bool(item["ignore_flag"]) for item in items], dtype=torch.bool) | (shown < _WHOLE * areas)
    boxes = ((in_view - corners[0]) / (corners[1] - corners[0])).flatten(1)
    labels = torch.tensor([item["bbox_label"] for item in items], dtype=torch.long)
    is_object, is_ignored = ~is_crowd & (shown > 0), is_crowd & (shown > 0)
    is_labelled = torch.tensor([name in record["labelled"] for name in names_of(record)])
    return Example(maps, boxes[is_object], labels[is_object], boxes[is_ignored], labels[is_ignored], is_labelled)


def detect_in(learner: ClassLearner, views: Views, record: Record, heads: Any = None) -> Predictions:
    """The predictions for a record's image before NMS, with these class heads or else with the model's own."""

    def found(view: Window) -> Predictions:
        boxes, scores = (part.cpu().numpy() for part in learner.detect(views[view].maps(), heads))
        labels, queries = kept_class_boxes(scores)
        boxes = boxes[labels, queries].clip(0, 1) * np.tile(np.subtract(view[2:], view[:2]), 2)
        spans = [record["tokens_positive"][label] for label in labels]
        return Predictions(record["img_id"], boxes, scores[labels, queries].astype(float), spans, labels=labels)

    whole, *tiles = views
    merger = TileMerger(found(whole), *whole[2:])
    for tile in tiles:
        merger.add(tile, found(tile))
    return merger.merged()


def after_nms(found: Predictions, record: Record, nms: Mapping[str, float]) -> Predictions:
    """The predictions after NMS, for the classes that have a threshold in `nms`."""
    found = with_nms(found, lambda spans: nms.get(phrase_text(record["text"], spans), 1))
    return Predictions(record["img_id"], found.boxes, found.scores, labels=found.labels)
