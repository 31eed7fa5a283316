"""A model's preprocessing as plain data, for a program without mmdet."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmcv.transforms import Resize as BaseResize
from mmdet.datasets.transforms import PackDetInputs, Resize
from mmengine.config import Config
from tokenizers import Tokenizer

from mmground.datasets.transforms.geometric import Letterbox, ResizeToGrid
from mmground.errors import GroundingError
from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.models import GroundingDetector
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.toolkit.model_zoo.configs import class_settings
from mmground.toolkit.model_zoo.folders import FORMAT_VERSION


def describe_preprocessing(
    model: GroundingDetector, cfg: Config, classes: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The content of preprocessing.json; docs/export.md describes its fields. `classes` replace the model's own."""
    of_classes = class_settings(cfg, classes)
    steps = [step for step in ImagePreprocessor(cfg, model).pipeline.transforms if not isinstance(step, PackDetInputs)]
    normaliser = model.data_preprocessor
    normalises = normaliser._enable_normalize
    return {
        "format_version": FORMAT_VERSION,
        "model": type(model).__name__,
        "resize": _resize(steps, cfg.filename or "the config"),
        "channel_order": "rgb" if normaliser._channel_conversion else "bgr",
        "mean": _numbers(normaliser.mean) if normalises else [0.0] * 3,
        "std": _numbers(normaliser.std) if normalises else [1.0] * 3,
        "max_tokens": model.tokenizer.max_tokens,
        "score_threshold": cfg.get("score_threshold", DEFAULT_THRESHOLD),
        "classes": of_classes["class_prompts"] or None,
        "class_thresholds": of_classes["class_thresholds"],
        "nms_thresholds": of_classes["nms_thresholds"],
        "tile": cfg.get("tile", 0),
        "chooses_one": model.chooses_one,
        "class_prefix": model.reading.class_template.removesuffix("{}"),
        "max_class_tokens": model.reading.max_class_tokens,
        "class_score": model.reading.class_score,
        "max_boxes": model.reading.max_boxes,
        "has_reader": model.tokenizer.reader is not None,
        "split_lists": model.reading.splits_lists,
    }


def _numbers(values: Any) -> list[float]:
    return [round(value, 5) for value in values.flatten().tolist()]


def _resize(steps: Sequence[Any], name: str) -> dict[str, Any] | None:
    if not steps:
        return None
    step = steps[0]
    how: dict[str, Any]
    if len(steps) == 1 and type(step) is Letterbox:
        how = {"interpolation": step.interpolation, "backend": "cv2", "fill": list(step.fill[::-1])}
        return {"mode": "letterbox", "size": [step.size, step.size], **how}
    if len(steps) == 1 and type(step) is ResizeToGrid:
        how = {"interpolation": step.interpolation, "backend": step.backend, "step": step.step}
        return {"mode": "grid", "size": list(step.scale), "min_short_side": step.min_short_side, **how}
    if len(steps) == 1 and type(step) in (Resize, BaseResize) and step.scale:
        how = {"interpolation": step.interpolation, "backend": step.backend}
        return {"mode": "fit" if step.keep_ratio else "stretch", "size": list(step.scale), **how}
    found = ", ".join(type(step).__name__ for step in steps)
    raise GroundingError(
        f"{name}: an export can describe one `Resize` with a `scale`, `ResizeToGrid` or `Letterbox`, and the test "
        f"pipeline has {found}; export with a config that has only that, and do the other steps in your own program"
    )


def tokenizer_json(model: GroundingDetector) -> str:
    """The tokenizer in the format of the `tokenizers` library, set to pad a batch."""
    tokenizer = model.tokenizer
    backend = Tokenizer.from_str(tokenizer.backend.to_str())
    backend.enable_padding(pad_id=tokenizer.pad_id, pad_token=backend.id_to_token(tokenizer.pad_id))
    return backend.to_str()
