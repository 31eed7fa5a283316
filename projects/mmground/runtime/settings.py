"""Noticing when weights meet other settings than those that they were trained with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmground.bundled.catalog import bundled_file
from mmground.bundled.folders import WEIGHTS, is_model_folder, plain_config, read_manifest
from mmground.bundled.upgrade import upgrade_config
from mmground.errors import GroundingError, warn
from mmground.models.pretrained import frozen_encoders
from mmground.runtime.preprocessing import image_transforms

# These change how a model trains, or where it starts, and not what its weights answer.
_IGNORED = {
    *("init_cfg", "pretrained", "frozen", "frozen_stages", "with_cp", "revision", "warm_start", "trained_parts"),
    *("train_cfg", "feature_augment", "criterion", "matcher", "dropout", "text_dropout", "_scope_", "_delete_"),
    *("start", "attention", "refine"),  # the keys must fit
    *("split_lists", "with_rounds", "export_weights_apart"),
}


def _flat(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if key not in _IGNORED]
    elif isinstance(value, (list, tuple)) and any(isinstance(item, (Mapping, list, tuple)) for item in value):
        items = list(enumerate(value))
    else:
        return {} if value is None else {path: list(value) if isinstance(value, tuple) else value}
    return {name: leaf for key, item in items for name, leaf in _flat(item, f"{path}.{key}").items()}


def answering_settings(cfg: Config) -> dict[str, Any]:
    """What decides a model's answers beside its weights, by dotted name."""
    try:
        steps = image_transforms(cfg)
    except GroundingError:
        steps = []
    return _flat(cfg.get("model"), "model") | _flat(steps, "test_pipeline")


def warn_of_other_settings(checkpoint: Mapping[str, Any], cfg: Config, source: object) -> None:
    """Compare with the config's text in a checkpoint, where it has one of plain values."""
    try:
        stored = Config(plain_config(checkpoint["meta"]["cfg"], source))
        upgrade_config(stored)
        theirs = answering_settings(stored)
    except (KeyError, TypeError, GroundingError):
        return
    ours = answering_settings(cfg)
    if "model.type" in theirs and (
        keys := sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key))
    ):
        shown = "; ".join(f"{key} was {theirs.get(key, 'unset')} and is {ours.get(key, 'unset')}" for key in keys[:4])
        more = f"; and {len(keys) - 4} more" * (len(keys) > 4)
        warn(f"{source}: these weights were trained with other settings: {shown}{more}")


def warn_of_other_encoders(model: Any, weights: Path) -> None:
    """Compare the frozen encoders with the checksums that a bundled model or a model folder keeps of its own."""
    if weights.name == WEIGHTS and is_model_folder(weights.parent):
        expected = {
            place: each.get("checksum") for place, each in read_manifest(weights.parent).get("encoders", {}).items()
        }
    elif weights == bundled_file(weights.name):
        expected = json.loads(bundled_file("encoders.json").read_text())[weights.stem]
    else:
        return
    for place, encoder in frozen_encoders(model).items():
        if expected.get(place) not in (None, encoder.checksum()):
            warn(f"{weights}: `{place}` ({encoder.name}) is not the encoder that these weights were trained with")
