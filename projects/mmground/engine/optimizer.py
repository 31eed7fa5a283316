"""An optimiser with a named group for each part of a model, and mixed precision on a CPU."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.utils import digit_version
from torch import nn

from mmground.errors import GroundingError
from mmground.models.weights import unwrapped

Settings = Mapping[str, Any]
DEFAULT_GROUP = "default"
_MMENGINES_KEYS = (
    *("custom_keys", "bias_lr_mult", "dcn_offset_lr_mult", "bypass_duplicate"),
    *("bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult", "flat_decay_mult"),
)


def _owner(path: str, names: Iterable[str]) -> str:
    """A name is the whole dotted path of a module, and the longest one that holds the parameter wins."""
    return max((name for name in names if path.startswith(f"{name}.")), key=len, default=DEFAULT_GROUP)


def parameter_groups(
    model: nn.Module, named: Mapping[str, Settings], decay_vectors: bool, overrides: Mapping[int, Settings]
) -> list[dict[str, Any]]:
    """The trainable parameters in groups with a `name`: a module of `named`, or "default", which comes first.

    A parameter gets its module's settings, updated by the `overrides` under its `id`.
    """
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            name, decay = _owner(path, named), {} if decay_vectors or parameter.dim() > 1 else {"weight_decay": 0.0}
            settings = {**named.get(name, {}), **decay, **overrides.get(id(parameter), {})}
            group = groups.setdefault((name, repr(sorted(settings.items()))), {"name": name, "params": [], **settings})
            group["params"].append(parameter)
    if not groups:
        raise GroundingError("every parameter of the model is frozen, so there is nothing to train")
    return sorted(groups.values(), key=lambda group: group["name"] != DEFAULT_GROUP)


def _settings_by_rule(model: nn.Module, optimizer: Settings, rules: Settings) -> dict[int, Settings]:
    """What mmengine's rules set. It also fills in the optimiser's rate and decay, which would undo a module's own."""
    groups: list[dict[str, Any]] = []
    DefaultOptimWrapperConstructor({"optimizer": optimizer}, rules).add_params(groups, model)
    settings: dict[int, Settings] = {}
    for group in groups:
        (parameter,) = group.pop("params")
        for key, factor in (("lr", "lr_mult"), ("weight_decay", "decay_mult")):
            if group.pop(factor, None) is None and group.get(key) == optimizer.get(key):
                group.pop(key, None)
        settings.setdefault(id(parameter), group)
    return settings


def name_groups(wrapper: Any, model: nn.Module, names: Iterable[str]) -> None:
    """Name the groups of another constructor, where they keep these modules apart from the rest."""
    paths, names = {id(parameter): path for path, parameter in model.named_parameters()}, set(names)
    groups = wrapper.optimizer.param_groups
    owners = [{_owner(paths[id(parameter)], names) for parameter in group["params"]} for group in groups]
    if all(len(modules) == 1 for modules in owners):
        for group, (name,) in zip(groups, owners, strict=True):
            group["name"] = name
        wrapper.group_names = names & {group["name"] for group in groups}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupOptimWrapperConstructor:
    """Build the optimiser with a learning rate for each module, and without the frozen parameters.

    Adam and AdamW use their fused kernel unless the config sets `fused` or `foreach`.

    `paramwise_cfg` takes:
        lr: Learning rates by module, such as `dict(backbone=1e-5)`. The rest get the optimiser's own.
        decay_vectors: False turns weight decay off for biases and the weights of norms.
        custom_keys, norm_decay_mult and mmengine's other keys: As there, and over the two above. An `lr_mult` is a
            factor on the optimiser's own rate; a key without one leaves the rate as it is.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        self.wrapper_cfg = {"type": "OptimWrapper", **optim_wrapper_cfg}
        self.optimizer_cfg = dict(self.wrapper_cfg.pop("optimizer"))
        options = dict(paramwise_cfg or {})
        self.rates = dict(options.pop("lr", None) or {})
        self.decay_vectors = options.pop("decay_vectors", True)
        self.rules = options
        if unknown := [key for key in options if key not in _MMENGINES_KEYS]:
            known = ", ".join(("lr", "decay_vectors", *_MMENGINES_KEYS))
            raise GroundingError(f"optim_wrapper.paramwise_cfg takes {known}, not `{unknown[0]}`")

    def __call__(self, model: nn.Module) -> OptimWrapper:
        model = unwrapped(model)
        modules = dict(model.named_modules())
        if unknown := [name for name in self.rates if name not in modules]:
            parts = ", ".join(child for child, _ in model.named_children())
            cause = f"the model has no module {unknown[0]!r}; it has {parts}"
            raise GroundingError(f"optim_wrapper.paramwise_cfg.lr: {cause}")
        # A key for a part of a module must not take that part off its module's schedule.
        keys = [key for key in self.rules.get("custom_keys", ()) if key in dict(model.named_children())]
        named: dict[str, Settings] = {key: {} for key in keys} | {name: {"lr": lr} for name, lr in self.rates.items()}
        overrides = _settings_by_rule(model, self.optimizer_cfg, self.rules) if self.rules else {}
        groups = parameter_groups(model, named, self.decay_vectors, overrides)
        cfg = {**self.optimizer_cfg, "params": groups}
        if cfg["type"] in ("Adam", "AdamW") and not {"fused", "foreach"} & cfg.keys():
            device = groups[0]["params"][0].device.type
            can_fuse = device == "cuda" or (device == "cpu" and digit_version(torch.__version__)[:2] >= (2, 4))
            cfg["fused" if can_fuse else "foreach"] = True
        wrapper = OPTIM_WRAPPERS.build(self.wrapper_cfg, default_args={"optimizer": OPTIMIZERS.build(cfg)})
        wrapper.group_names = set(named)  # with those of frozen modules, which have no group
        return wrapper


@OPTIM_WRAPPERS.register_module()
class AutocastOptimWrapper(OptimWrapper):
    """Mixed precision in bfloat16, which needs no loss scale and, unlike `AmpOptimWrapper`, runs on a CPU too."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        device = next(model.parameters()).device.type
        with super().optim_context(model), torch.autocast(device, dtype=torch.bfloat16):
            yield

    def step(self, **kwargs: Any) -> None:
        """As a loss scaler does, skip a step whose gradient is not finite."""
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if torch.stack(torch._foreach_norm(gradients)).isfinite().all():
            super().step(**kwargs)
