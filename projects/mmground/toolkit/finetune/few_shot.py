"""Teaching a model classes from labelled images: what `--like` and a fine-tune on classes share."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from torch import Tensor

from mmground.engine.conv_bn_fusion import shallow_copy
from mmground.engine.feature_cache import eviction as bound
from mmground.engine.feature_cache.fill import fill
from mmground.engine.feature_cache.store import FeatureStore, encoder_key
from mmground.errors import GroundingError, warn
from mmground.formats.class_data import Examples, first_spellings, has_area, names_of, with_classes
from mmground.formats.class_lists import default_prompt, spelling_among, with_known_prompts
from mmground.formats.records import Record
from mmground.models import GroundingDetector
from mmground.models.learning import ClassLearner, Example
from mmground.models.samples import rows_of
from mmground.toolkit.inference.postprocessing.prompts import alternatives
from mmground.toolkit.inference.postprocessing.tile_merger import (
    TILED_NMS,
    Sizes,
    Window,
    check_tile,
    side_for,
    windows,
)
from mmground.toolkit.inference.preprocessing import ImagePreprocessor, config_scope, image_transforms
from mmground.toolkit.model_zoo.configs import RUNTIME, model_settings
from mmground.toolkit.model_zoo.folders import History
from mmground.utils.files import cache_folder
from mmground.utils.images import decoder_version, image_digest, image_size, read_rgb

Views = dict[Window, Example]  # of one image: the whole of it, then its tiles
_WHOLE = 0.95  # of a thing's area: with less of it in a tile, it is neither an example nor a counter-example


def prompts_of(classes: Sequence[str], cfg: Config, given: Mapping[str, str] | None) -> dict[str, str]:
    """What each class is asked by: the words that were given, or else the model's, or else its name."""
    given, find = given or {}, spelling_among(classes)
    worded = {find(name): prompt for name, prompt in given.items() if prompt != default_prompt(name)}
    prompts = {name: worded.get(name) or default_prompt(name) for name in classes}
    prompts = with_known_prompts(prompts, cfg.get("class_prompts") or {})
    if several := [name for name, prompt in prompts.items() if alternatives(name, prompt) != [prompt]]:
        raise GroundingError(f"the class {several[0]!r} is learned from its boxes, so it takes one prompt, without |")
    return prompts


def tile_of(cfg: Config, records: Sequence[Record]) -> int:
    """The side of the tiles in which classes are taught and then asked: the model's own, or one for their boxes."""
    check_tile(tile := cfg.get("tile"))
    return side_for(box_sizes(records)) if tile in (None, "auto") else tile


def box_sizes(records: Sequence[Record]) -> Sizes:
    objects: list[tuple[float, int, int]] = []
    for record in records:
        boxes = [item["bbox"] for item in record["instances"] if has_area(item) and not item["ignore_flag"]]
        size = image_size(record["img_path"])
        objects += [(math.sqrt((right - left) * (bottom - top)), *size) for left, top, right, bottom in boxes]
    return objects


def own_settings(cfg: Config) -> Config:
    """The settings of a config's model and its classes, without those that trained it."""
    own = {"default_scope": "mmdet", "class_prompts": dict(cfg.get("class_prompts") or {})}
    return Config({**model_settings(cfg.to_dict()), **RUNTIME, **own})


def learner_of(model: Any, cfg: Config, prompts: Mapping[str, str]) -> ClassLearner | None:
    with config_scope(cfg):
        learner = model.class_learner(list(prompts.values())) if isinstance(model, GroundingDetector) else None
    if learner is not None:  # a prompt that is too long to be asked shows now
        rows_of(model, DetDataSample(metainfo={"text": "", "class_prompts": list(prompts.values())}))
    return learner


def expected_threshold(images: int) -> float:
    """For a class that so many images show. A head scores new things the lower, the fewer it has seen."""
    return min(7 * images, 20) / 100


@contextmanager
def stored_examples(learner: ClassLearner, model: Any, cfg: Config, records: Sequence[Record]) -> Iterator[list[Views]]:
    """Each record's views, by the config's `tile`. Their maps are in the feature cache, or are encoded first."""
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
                raise GroundingError("classes are taught only to a model whose test pipeline neither pads nor crops")
            store.write(key, [level[0].permute(1, 2, 0) for level in learner.encoder(image.pixels)], path)

    def maps(key: str) -> tuple[Tensor, ...]:
        return tuple(level.to(device).float().permute(2, 0, 1)[None] for level in store.read(key))

    with ExitStack() as stack:
        stack.callback(bound.lease(root))
        pairs = list(zip(records, keys, strict=True))
        jobs = {key: (record["img_path"], window) for record, own in pairs for window, key in own.items()}
        fill(store, jobs, encode, 1, "image")
        bound.trim(root, bound.MAX_GB)
        yield [{view: _example(record, view, partial(maps, key)) for view, key in own.items()} for record, own in pairs]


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
    things, crowds = ~is_crowd & (shown > 0), is_crowd & (shown > 0)
    is_labelled = torch.tensor([name in record["labelled"] for name in names_of(record)])
    return Example(maps, boxes[things], labels[things], boxes[crowds], labels[crowds], is_labelled)


def can_start_afresh(history: History, classes: Sequence[str], records: Sequence[Record]) -> Tensor:
    """(K,): the classes whose every earlier training image is among these, labelled for it."""
    marks = [(History.mark(image_digest(record["img_path"])), record["labelled"]) for record in records]
    earlier = (history.images_of(name) for name in classes)
    present = ({mark for mark, labelled in marks if name in labelled} for name in classes)
    return torch.tensor([bool(old) and old <= new for old, new in zip(earlier, present, strict=True)])


def with_lesson(history: History, records: Sequence[Record], classes: Collection[str]) -> History:
    """The history of a model that was taught these classes from these images."""
    return history.after((image_digest(r["img_path"]), [n for n in classes if n in r["labelled"]]) for r in records)


@torch.no_grad()
def learn_examples(
    model: Any, cfg: Config, examples: Examples, prompts: Mapping[str, str] | None = None
) -> tuple[Any, Config]:
    """A model that also finds what the examples mark, and its config. It keeps `model`'s classes and weights."""
    for note in examples.notes:
        warn(note)
    spelt = first_spellings([cfg.get("class_prompts") or (), examples.classes])
    classes = [spelt[name] for name in examples.classes]
    asked, records = prompts_of(classes, cfg, prompts), with_classes(examples.records, classes, spelt)
    model = shallow_copy(model) if isinstance(model, GroundingDetector) else model
    if (learner := learner_of(model, cfg, asked)) is None:
        raise GroundingError("this model cannot learn from examples; dq-detr-open and its fine-tunes can")
    cfg = own_settings(cfg)
    cfg.tile = tile_of(cfg, records)
    history = History.model_validate(cfg.get("history") or {})
    marks = (
        {item["bbox_label"] for item in r["instances"] if has_area(item) and not item["ignore_flag"]} for r in records
    )
    images = torch.bincount(torch.tensor([label for own in marks for label in own]), minlength=len(asked))
    with stored_examples(learner, model, cfg, records) as stored:
        afresh = can_start_afresh(history, classes, records)
        shown = [each for views in stored for n, each in enumerate(views.values()) if not n or len(each.boxes)]
        (lesson,) = learner.fit(shown, torch.ones(1, len(shown), dtype=torch.bool), images[None] > 0, afresh, False)
    taught = {label: name for label, name in enumerate(asked) if images[label]}
    cfg.model, cfg.class_prompts = learner.adopt(lesson, taught, cfg.model.to_dict()), {**cfg.class_prompts, **asked}
    thresholds = {name: expected_threshold(int(images[label])) for label, name in taught.items()}
    cfg.class_thresholds = {**cfg.get("class_thresholds", {}), **thresholds}
    if cfg.tile:
        cfg.nms_thresholds = {**dict.fromkeys(thresholds, TILED_NMS), **cfg.get("nms_thresholds", {})}
    cfg.history = with_lesson(history, records, taught.values()).model_dump()
    return model, cfg
