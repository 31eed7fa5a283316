"""The `feature_cache` setting: fill the cache for a data set, and make the data set read it."""

import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.logging import print_log
from torch import nn

from mmground.engine.feature_cache import eviction
from mmground.engine.feature_cache.fill import ImageJob, encode_images, encode_phrases, encode_texts, fill
from mmground.engine.feature_cache.pipeline import (
    StoredImage,
    StoredPipeline,
    fixed_steps,
    flips,
    pixel_steps,
    text_key,
)
from mmground.engine.feature_cache.store import FeatureStore, digest, encoder_key
from mmground.engine.preflight import dataset_parts
from mmground.errors import GroundingError
from mmground.formats.fields import located
from mmground.models import GroundingDetector
from mmground.models.samples import prompt_sample, sample_name
from mmground.utils.hardware import has_native_bf16
from mmground.utils.images import decoder_version, image_size

_STAGES = {"backbone": ("extract_feat", "apply_neck"), "language_model": ("encode_tokens", "apply_text_neck")}


def with_feature_cache(dataloader: dict[str, Any], model: GroundingDetector, cfg: Config) -> dict[str, Any]:
    """Fill the feature cache for a data set, and make the data set read it.

    Args:
        dataloader: A data loader's config.
        model: The detector whose frozen encoders are cached.
        cfg: Its `feature_cache` has the folder as `root`. With `amp=True`, a device that has bfloat16 instructions
            uses them for the images. Past `max_gb`, the least recently used entries that no run reads are evicted.

    Returns:
        A copy of `dataloader` whose data set is built, and attaches the encoders' outputs to each sample.
    """
    settings = dict(cfg.feature_cache)
    if set(settings) - {"amp", "max_gb"} != {"root"}:
        raise GroundingError(f"feature_cache takes `root`, and may take `amp` and `max_gb`, not {sorted(settings)}")
    was_training, root = model.training, Path(settings["root"])
    try:
        dataset = dataloader["dataset"]
        dataset = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        frozen = _cached_parts(model)
        model.eval()
        print_log(f"Using the feature cache in {root} for: {', '.join(frozen) or 'nothing'}", "current")
        weakref.finalize(dataset, eviction.lease(root))
        for part in dataset_parts(dataset):
            _attach(part, model, cfg, frozen, root)
        eviction.trim(root, settings.get("max_gb", eviction.MAX_GB))
    finally:
        model.train(was_training)
    return {**dataloader, "dataset": dataset}


def _cached_parts(model: GroundingDetector) -> list[str]:
    """The encoders whose stored output can stand for running them."""
    model.train()
    parts = [name for name, part in model.named_children() if name in _STAGES and _is_constant(part)]
    if not parts:
        raise GroundingError("feature_cache needs a frozen backbone or text encoder, with its dropout off")
    for name, (stage, neck) in _STAGES.items():
        if name in parts and not model.has_usual_stage(stage):
            parts.remove(name)
            cause = f"{type(model).__name__} overrides `{stage}`"
            print_log(f"{cause}, so `{name}` runs at every step; override `{neck}` to have it cached", "current")
    return parts


def _is_constant(encoder: nn.Module) -> bool:
    """Whether an encoder in training mode gives one output for one input, now and later."""
    changes = (nn.modules.batchnorm._BatchNorm, nn.Dropout)
    is_moving = any(module.training and isinstance(module, changes) for module in encoder.modules())
    return not is_moving and not any(parameter.requires_grad for parameter in encoder.parameters())


def _settings(encoder: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in encoder.items() if key != "revision"}  # the weights are in the key themselves


def _attach(dataset: Any, model: GroundingDetector, cfg: Config, frozen: list[str], root: Path) -> None:
    stored = StoredPipeline(list(dataset.pipeline.transforms), dataset.test_mode and model.reads_pixels)
    steps = pixel_steps(stored.transforms) if "backbone" in frozen else []
    first_sample: dict[str, Any] = {}
    names: dict[str, str] = {}
    vectors = None if dataset.test_mode else model.phrase_vectors
    for index in range(len(dataset)):
        record = dataset.get_data_info(index)
        first_sample.setdefault(record["img_path"], record["img_id"])
        if "language_model" in frozen:
            sample = DetDataSample(metainfo={key: value for key, value in record.items() if key != "instances"})
            prompts = model.prompts(sample)
            stored.texts[record["img_id"]] = texts = model.prompt_texts(sample, prompts)
            names |= dict.fromkeys(texts, sample_name(sample))
            if vectors is not None:
                rows = [prompt_sample(sample, prompt) for prompt in prompts]
                stored.phrases[record["img_id"]] = [text for row in rows for text in vectors.true_phrases(row)]

    if "language_model" in frozen:
        key = encoder_key(model.language_model, _settings(cfg.model.language_model))
        stored.text_store = store = FeatureStore(root / f"text-{key}")
        jobs = {text_key(text): (text, names[text]) for text in sorted(names, key=len)}  # little padding
        fill(store, jobs, partial(encode_texts, model, store), 64, "text")
    if vectors is not None and stored.phrases:
        key = encoder_key(vectors.phrase_encoder, vectors.vector_settings)
        stored.phrase_store = store = FeatureStore(root / f"phrase-{key}")
        phrases = sorted({text for texts in stored.phrases.values() for text in texts}, key=len)
        fill(store, {text_key(text): text for text in phrases}, partial(encode_phrases, vectors, store), 128, "phrase")
    if "backbone" in frozen:
        key = encoder_key(model.backbone, [_settings(cfg.model.backbone), cfg.model.get("data_preprocessor")])
        device = next(model.parameters()).device
        amp = bool(cfg.feature_cache.get("amp")) and has_native_bf16(device)
        store = FeatureStore(root / (f"image-{key}-bf16" if amp else f"image-{key}"))
        images, image_jobs = _image_jobs(first_sample, steps)
        with torch.autocast(device.type, torch.bfloat16) if amp else nullcontext():
            fill(store, image_jobs, partial(encode_images, model, store), 8, "image")
        stored.use_images(store, images)
    dataset.pipeline = stored


def _image_jobs(first_sample: dict[str, Any], steps: list[Any]) -> tuple[dict[str, StoredImage], dict[str, ImageJob]]:
    """Key each photograph by its bytes and by the steps that prepare it."""
    variants = {flip: fixed_steps(steps, flip) for flip in ((False, True) if flips(steps) else (False,))}
    recipes = {flip: repr([(type(s).__name__, vars(s)) for s in fixed]).encode() for flip, fixed in variants.items()}
    images = {}
    jobs: dict[str, ImageJob] = {}
    for path, img_id in first_sample.items():
        with located(f"sample {img_id!r}"):
            width, height = image_size(path)
        content = Path(path).read_bytes() + decoder_version(path).encode()
        images[path] = StoredImage((height, width), {flip: digest(recipes[flip] + content) for flip in variants})
        jobs |= {key: ImageJob(path, img_id, variants[flip]) for flip, key in images[path].keys.items()}
    by_shape = sorted(jobs.items(), key=lambda item: (shape := images[item[1].path].shape)[0] / shape[1])
    return images, dict(by_shape)  # neighbours are resized alike, and run together
