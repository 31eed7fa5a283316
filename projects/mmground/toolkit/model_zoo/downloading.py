"""Fetching all that a model needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmground.models import hub
from mmground.toolkit.finetune.few_shot import learner_of
from mmground.toolkit.inference.postprocessing.masks import Masker
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.toolkit.model_zoo.loading import build_model, load_config
from mmground.utils.configs import config_scope
from mmground.utils.files import PathLike


def download(model: PathLike, cfg_options: Mapping[str, Any] | None = None, trust: bool = False) -> set[Path]:
    """Build the model and its preprocessing as a run would, and return the cached folders and files that this took.

    For a config, these include the weights that its training starts from.
    """
    hub.used.clear()
    cfg = load_config(model, cfg_options, trust)
    network: Any = build_model(cfg)
    ImagePreprocessor(cfg, network)
    learner_of(network, cfg, {"object": "object"})  # which has an encoder of its own
    if cfg.get("train_cfg"):
        hub.fetch_start_weights(network)
        if getattr(network, "warm_start", None):
            with config_scope(cfg):
                network.init_weights()
    return set(hub.used)


def download_masks() -> set[Path]:
    """`download` for the model of the masks."""
    hub.used.clear()
    Masker()
    return set(hub.used)
