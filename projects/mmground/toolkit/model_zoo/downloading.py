"""Fetching all that a model needs."""

from collections.abc import Iterable, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any

from mmground.models import GroundingDetector, hub
from mmground.toolkit.finetune.few_shot import learner_of
from mmground.toolkit.inference.postprocessing.masks import Masker
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.toolkit.model_zoo.folders import is_export
from mmground.toolkit.model_zoo.loading import build_model, load_config
from mmground.utils.configs import config_scope
from mmground.utils.files import PathLike


def download(models: Iterable[PathLike], masks: bool, cfg_options: Mapping[str, Any], trust: bool) -> set[Path]:
    """Build each model and its preprocessing as a run would, and return the cached folders and files that this took.

    For a config, these include the weights that its training starts from. `masks` adds the model of the masks.
    """
    hub.used.clear()
    for model in filterfalse(is_export, models):
        cfg = load_config(model, cfg_options, trust)
        network: Any = build_model(cfg)
        ImagePreprocessor(cfg, network)
        learner_of(network, cfg, {"object": "object"})  # which has an encoder of its own
        if isinstance(network, GroundingDetector):
            network.load_lazy_parts()
        if cfg.get("train_cfg"):
            hub.fetch_start_weights(network)
            if getattr(network, "warm_start", None):
                with config_scope(cfg):
                    network.init_weights()
    if masks:
        Masker()
    return set(hub.used)
