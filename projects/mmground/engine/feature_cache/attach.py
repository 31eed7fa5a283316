"""The `feature_cache` setting: fill the cache for a data set, and make the data set read it."""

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
from mmground.images import image_size
from mmground.models import GroundingDetector
from mmground.models.probes import probe_pixels, probe_tokens
from mmground.models.replay import intercepted
from mmground.models.samples import sample_name
from mmground.runtime.hardware import has_bf16

_STAGES = {"backbone": "extract_feat", "language_model": "encode_tokens"}


def with_feature_cache(dataloader: dict[str, Any], model: GroundingDetector, cfg: Config) -> dict[str, Any]:
    """A copy of a data loader's config whose data set carries the outputs of the model's frozen encoders.

    The cache lies under `cfg.feature_cache["root"]`, and is filled first where it has gaps. With `amp=True`, a
    device that has bfloat16 instructions uses them to encode the images.
    """
    settings = dict(cfg.feature_cache)
    if set(settings) - {"amp"} != {"root"}:
        raise GroundingError(f"feature_cache takes `root`, and may take `amp`, not {sorted(settings)}")
    was_training = model.training
    model.train()
    constant = [name for name, part in model.named_children() if name in _STAGES and _is_constant(part)]
    model.eval()
    try:
        frozen = {name: _stage_settings(model, name) for name in constant}
        if not frozen:
            raise GroundingError("feature_cache needs a frozen backbone or text encoder, with its dropout off")
        print_log(f"Using the feature cache in {settings['root']} for: {', '.join(frozen)}", "current")
        dataset = dataloader["dataset"]
        dataset = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        for part in dataset_parts(dataset):
            _attach(part, model, cfg, frozen, Path(settings["root"]))
    finally:
        model.train(was_training)
    return {**dataloader, "dataset": dataset}


def _is_constant(encoder: nn.Module) -> bool:
    """Whether an encoder in training mode gives one output for one input, now and later."""
    changes = (nn.modules.batchnorm._BatchNorm, nn.Dropout)
    is_moving = any(module.training and isinstance(module, changes) for module in encoder.modules())
    return not is_moving and not any(parameter.requires_grad for parameter in encoder.parameters())


def _stage_settings(model: GroundingDetector, part: str) -> list[str]:
    """What an overridden stage adds to the key: a hash of what it makes of a probe before its encoder sees that.

    The encoder's output can stand for its input only if nothing trains before it and nothing else reads the pixels.
    """
    name = _STAGES[part]
    if getattr(type(model), name) is getattr(GroundingDetector, name):
        return []
    pixels = probe_pixels(1, *model.probe_size(64, 96)).to(next(model.parameters()))
    stage, probe = getattr(model, name), pixels if part == "backbone" else probe_tokens(model, (5,))
    calls = []
    with getattr(model, part).register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        stage(probe)
    fits = len(calls) == 1 and not calls[0][0].requires_grad
    if fits and part == "backbone":
        with intercepted(model, part, lambda *_: calls[0][1]):
            replayed = stage(torch.zeros_like(pixels))
        fits = all(map(torch.allclose, replayed, stage(pixels)))
    if not fits:
        raise GroundingError(
            f"feature_cache: {type(model).__name__}.{name} must call `{part}` once, train nothing before it, and read "
            "the pixels through it alone; set feature_cache=None"
        )
    return [digest(calls[0][0].half().cpu().numpy().tobytes())]


def _settings(encoder: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in encoder.items() if key != "revision"}  # the weights are in the key themselves


def _attach(dataset: Any, model: GroundingDetector, cfg: Config, frozen: dict[str, list[str]], root: Path) -> None:
    transforms = list(dataset.pipeline.transforms)
    steps = pixel_steps(transforms) if "backbone" in frozen else []
    first_sample: dict[str, Any] = {}
    queries: dict[Any, list[str]] = {}
    names: dict[str, str] = {}
    phrases: dict[Any, list[str]] = {}
    for index in range(len(dataset)):
        record = dataset.get_data_info(index)
        first_sample.setdefault(record["img_path"], record["img_id"])
        if "language_model" in frozen:
            sample = DetDataSample(metainfo={key: value for key, value in record.items() if key != "instances"})
            queries[record["img_id"]] = model.texts_of(sample)
            names |= dict.fromkeys(queries[record["img_id"]], sample_name(sample))
            if model.text_neck is not None and not dataset.test_mode:
                rows = model.training_rows(sample)
                phrases[record["img_id"]] = [text for row in rows for text in model.text_neck.true_phrases(row)]

    image_store = text_store = phrase_store = None
    images: dict[str, StoredImage] = {}
    if "language_model" in frozen:
        key = encoder_key(model.language_model, _settings(cfg.model.language_model))
        text_store = FeatureStore(root / "-".join(["text", key, *frozen["language_model"]]))
        texts = {text_key(text): (text, names[text]) for text in sorted(names, key=len)}  # little padding
        fill(text_store, texts, partial(encode_texts, model, text_store), 64, "text")
    if phrases:
        key = encoder_key(model.text_neck.phrase_encoder, model.text_neck.vector_settings)
        phrase_store = FeatureStore(root / f"phrase-{key}")
        wanted = {text_key(text): text for text in sorted({text for own in phrases.values() for text in own}, key=len)}
        fill(phrase_store, wanted, partial(encode_phrases, model, phrase_store), 128, "phrase")
    if "backbone" in frozen:
        key = encoder_key(model.backbone, [_settings(cfg.model.backbone), cfg.model.get("data_preprocessor")])
        device = next(model.parameters()).device
        amp = bool(cfg.feature_cache.get("amp")) and (
            torch.cuda.is_bf16_supported() if device.type == "cuda" else has_bf16()
        )
        image_store = FeatureStore(root / "-".join(["image", key, *frozen["backbone"], *["bf16"] * amp]))
        images, jobs = _image_jobs(first_sample, steps)
        with torch.autocast(device.type, torch.bfloat16) if amp else nullcontext():
            fill(image_store, jobs, partial(encode_images, model, image_store), 8, "image")
    dataset.pipeline = StoredPipeline(transforms, image_store, images, text_store, queries, phrase_store, phrases)


def _image_jobs(first_sample: dict[str, Any], steps: list[Any]) -> tuple[dict[str, StoredImage], dict[str, ImageJob]]:
    """Key each photograph by its bytes and by the steps that prepare it."""
    variants = {flip: fixed_steps(steps, flip) for flip in ((False, True) if flips(steps) else (False,))}
    recipes = {flip: repr([(type(s).__name__, vars(s)) for s in fixed]).encode() for flip, fixed in variants.items()}
    images = {}
    jobs: dict[str, ImageJob] = {}
    for path, img_id in first_sample.items():
        with located(f"sample {img_id!r}"):
            width, height = image_size(path)
        content = Path(path).read_bytes()
        images[path] = StoredImage((height, width), {flip: digest(recipes[flip] + content) for flip in variants})
        jobs |= {key: ImageJob(path, img_id, variants[flip]) for flip, key in images[path].keys.items()}
    by_shape = sorted(jobs.items(), key=lambda item: (shape := images[item[1].path].shape)[0] / shape[1])
    return images, dict(by_shape)  # neighbours are resized alike, and run together
