"""From a model's name or config to a network with its weights."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from mmengine.utils import import_modules_from_strings

import mmground.register  # noqa: F401
from mmground.bundled.catalog import BUNDLED, config_path, resolve_model, weights_path
from mmground.bundled.folders import is_model_folder, plain_config, read_manifest
from mmground.bundled.upgrade import upgrade_config
from mmground.errors import GroundingError
from mmground.models.pretrained import HFEncoder
from mmground.models.weights import load_state, read_checkpoint
from mmground.runtime.preprocessing import config_scope
from mmground.runtime.settings import warn_of_other_encoders, warn_of_other_settings

PathLike = str | os.PathLike[str]


def load_config(model: PathLike | Config, cfg_options: Mapping[str, Any] | None = None) -> Config:
    """A copy of the config, with its `custom_imports` done. `cfg_options` has dotted keys, as in mmdet's scripts."""
    if isinstance(model, Config):
        cfg, name = copy.deepcopy(model), model.filename or "the config"
    elif is_model_folder(model):
        name, manifest = resolve_config(model), read_manifest(Path(model))
        settings = plain_config(Path(name).read_bytes(), name)
        own = {"class_prompts": manifest["classes"], "score_threshold": manifest["threshold"]}
        cfg = Config({**settings, **own}, filename=name)
    else:
        name = resolve_config(model)
        try:
            cfg = Config.fromfile(name, import_custom_modules=False)
        except Exception as error:  # a config is a program, and fails in any way
            raise GroundingError(f"{name}: cannot read the config: {type(error).__name__}: {error}") from None
    upgrade_config(cfg)
    try:
        cfg.merge_from_dict(dict(cfg_options or {}))
    except (TypeError, KeyError) as error:
        raise GroundingError(f"{name}: cannot apply the options {dict(cfg_options or {})}: {error}") from None
    try:
        import_modules_from_strings(**cfg.get("custom_imports", {"imports": []}))
    except ImportError as error:
        raise GroundingError(f"{name}: `custom_imports` failed: {error.__context__ or error}") from None
    return cfg


def resolve_config(model: PathLike) -> str:
    """The config file of a model, whether or not its weights are at hand."""
    return str(config_path(str(model)) if model in BUNDLED else resolve_model(model)[0])


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The named device, or else the GPU where there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise GroundingError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    return chosen


def build_model(cfg: Config) -> torch.nn.Module:
    """The config's network in evaluation mode. Only its pretrained encoders have weights yet."""
    name = cfg.filename or "the config"
    if "model" not in cfg:
        raise GroundingError(f"{name}: the config has no `model`")
    try:
        with config_scope(cfg):
            return revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    except (KeyError, TypeError) as error:
        raise GroundingError(f"{name}: cannot build the model: {error}") from error


def load_model(
    model: PathLike | Config,
    weights: PathLike | None = None,
    device: str | torch.device | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> tuple[Any, Config]:
    """A network in evaluation mode on its device, and its config.

    No weight is left random: the file may lack only a pretrained encoder that the config's `weight_keys` names.
    The config always comes from `model`; one that is stored in the checkpoint is only compared with it.

    Args:
        model: A bundled model, a model folder, a config file, the name of a shipped config, or a `Config`.
        weights: A .pth or .safetensors file, or a bundled model. Not needed where the model brings its own.
        device: The default is the GPU where there is one.
        cfg_options: Changes to the config, such as `{"model.test_cfg.boxes_per_query": 10}`.
    """
    if isinstance(model, Config):
        name, path = model.filename or "the config", None if weights is None else weights_path(weights)
    else:
        name, path = model, resolve_model(model, weights)[1]
    target, cfg = choose_device(device), load_config(model, cfg_options)
    if path is None:
        with config_scope(cfg), MODELS.switch_scope_and_registry(None) as registry:
            kind = (cfg.get("model") or {}).get("type", "")
            if not getattr(registry.get(kind) if isinstance(kind, str) else kind, "comes_trained", False):
                raise GroundingError(f"{name}: a config has no weights of its own; give a checkpoint with --weights")
        return build_model(cfg).to(target), cfg
    checkpoint = read_checkpoint(path)
    state = checkpoint["state_dict"]
    network = build_model(cfg)
    declared = cfg.get("weight_keys") or {}
    load_state(network, state, path, _may_lack(network, declared.get("missing", ())), declared.get("unexpected", ()))
    warn_of_other_settings(checkpoint, cfg, path)
    warn_of_other_encoders(network, path)
    return network.to(target), cfg


def _may_lack(network: torch.nn.Module, declared: Any) -> list[str]:
    """The pretrained encoders among the declared prefixes. A fine-tuning config may also declare new, random parts."""
    prefixes = (declared,) if isinstance(declared, str) else tuple(declared)
    encoders = [f"{name}." for name, part in network.named_modules() if isinstance(part, HFEncoder) and part.pretrained]
    return [encoder for encoder in encoders if encoder.startswith(prefixes)]
