"""From a model's name or config to a network with its weights."""

import copy
import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS

import mmground.register  # noqa: F401
from mmground.engine.settings_check import check_encoders, check_settings
from mmground.errors import GroundingError, first_line, warn
from mmground.models.pretrained import HFEncoder
from mmground.models.weights import load_state, read_checkpoint
from mmground.toolkit.model_zoo.configs import read_config
from mmground.toolkit.model_zoo.folders import resolve_model
from mmground.toolkit.model_zoo.schema import MODEL
from mmground.utils.catalog import BUNDLED, config_path, folder_of, weights_path
from mmground.utils.configs import config_scope, import_parts, registered
from mmground.utils.files import PathLike


def load_config(
    model: PathLike | Config,
    cfg_options: Mapping[str, Any] | None = None,
    trust: bool = False,
    for_training: bool = False,
) -> Config:
    """A copy of the config, with its `custom_imports` done. `cfg_options` has dotted keys, as in mmdet's scripts.

    A model folder gives only the settings of its model. `for_training` also takes its data and its schedule; of a
    bundled model, those are in the config that trained it. `trust` is as in `load_model`.
    """
    if isinstance(model, Config):
        cfg = copy.deepcopy(model)
    elif model in BUNDLED and for_training:
        cfg = read_config(config_path(str(model)))
    else:
        path = resolve_model(model)[0]
        cfg = read_config(path, trust, for_training)
        if trust and (folder := folder_of(path)) and str(folder.absolute()) not in sys.path:
            sys.path.append(str(folder.absolute()))  # for the modules that it brings
        if not for_training and (folder_of(path) or "work_dir" in cfg):
            _drop_ignored_settings(cfg)
    name = cfg.filename or "the config"
    try:
        cfg.merge_from_dict(dict(cfg_options or {}))
    except (AttributeError, KeyError, TypeError) as error:
        raise GroundingError(f"{name}: cannot apply the options {dict(cfg_options or {})}: {error}") from None
    import_parts(cfg, name)
    return cfg


def _drop_ignored_settings(cfg: Config) -> None:
    """Earlier releases ignored a setting that our detectors do not read, and stored it in runs and model folders."""
    if (kind := str((cfg.get("model") or {}).get("type"))) not in MODEL["model"]:
        return
    import_parts(cfg, cfg.filename)
    for part, stage in itertools.product(registered(kind), ("train", "test")):
        for key in set(cfg.model.get(f"{stage}_cfg") or ()) - set(getattr(part, f"{stage}_settings", ())):
            del cfg.model[f"{stage}_cfg"][key]
            warn(f"{cfg.filename}: `model.{stage}_cfg.{key}` has no effect, and is left out")


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The named device, or else the GPU where there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise GroundingError(f"cannot use the device {device!r}: {first_line(error)}") from None
    return chosen


def build_model(cfg: Config) -> torch.nn.Module:
    """The config's network in evaluation mode. Only its pretrained encoders have weights yet."""
    name = cfg.filename or "the config"
    if "model" not in cfg:
        raise GroundingError(f"{name}: the config has no `model`")
    try:
        with config_scope(cfg):
            return revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    except GroundingError:
        raise
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise GroundingError(f"{name}: cannot build the model: {error}") from error


def load_model(
    model: PathLike | Config,
    weights: PathLike | None = None,
    device: str | torch.device | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> tuple[Any, Config]:
    """Build a model and load its weights.

    No weight is left random: the file may lack only a pretrained encoder that the config's `weight_keys` names.
    The config always comes from `model`; one that is stored in the checkpoint is only compared with it.

    Args:
        model: A bundled model, a model folder, a config file, the name of a shipped config, or a `Config`.
        weights: A .pth or .safetensors file, or a bundled model. Not needed where the model brings its own.
        device: The default is the GPU where there is one.
        cfg_options: Changes to the config, such as `{"model.test_cfg.boxes_per_query": 10}`.
        trust: Let a model folder run code of its own, and name files outside itself.

    Returns:
        The network, in evaluation mode on its device, and its config.
    """
    if isinstance(model, Config):
        name, path = model.filename or "the config", None if weights is None else weights_path(weights)
    else:
        name, path = model, resolve_model(model, weights)[1]
    target, cfg = choose_device(device), load_config(model, cfg_options, trust)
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
    check_settings(checkpoint, cfg, path)
    check_encoders(network, path)
    return network.to(target), cfg


def _may_lack(network: torch.nn.Module, declared: Any) -> list[str]:
    """The pretrained encoders among the declared prefixes. A fine-tuning config may also declare new, random parts."""
    prefixes = (declared,) if isinstance(declared, str) else tuple(declared)
    encoders = [f"{name}." for name, part in network.named_modules() if isinstance(part, HFEncoder) and part.pretrained]
    return [encoder for encoder in encoders if encoder.startswith(prefixes)]
