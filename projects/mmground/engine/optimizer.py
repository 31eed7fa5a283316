"""An optimiser with a named group for each part of a model, and mixed precision on a CPU."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.optim import OptimWrapper
from mmengine.utils import digit_version
from torch import nn

from mmground.errors import GroundingError
from mmground.models.weights import unwrapped

DEFAULT_GROUP = "default"


def parameter_groups(model: nn.Module, rates: dict[str, float], decay_vectors: bool) -> list[dict[str, Any]]:
    """The trainable parameters in groups with a `name`: a key of `rates`, or "default", which comes first.

    A key is the whole dotted path of a module, and the longest one that fits wins.
    """
    modules = dict(model.named_modules())
    for name in rates:
        if name not in modules:
            parts = ", ".join(child for child, _ in model.named_children())
            raise GroundingError(f"optim_wrapper.paramwise_cfg.lr: the model has no module {name!r}; it has {parts}")
    members = defaultdict(list)
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            name = max((name for name in rates if path.startswith(f"{name}.")), key=len, default=DEFAULT_GROUP)
            members[name, decay_vectors or parameter.dim() > 1].append(parameter)
    if not members:
        raise GroundingError("every parameter of the model is frozen, so there is nothing to train")
    groups: list[dict[str, Any]] = []
    for name, decays in sorted(members, key=lambda key: key[0] != DEFAULT_GROUP):
        groups.append({"name": name, "params": members[name, decays]})
        if name in rates:
            groups[-1]["lr"] = rates[name]
        if not decays:
            groups[-1]["weight_decay"] = 0.0
    return groups


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupOptimWrapperConstructor:
    """Builds the optimiser over `parameter_groups`. Frozen parameters are left out.

    Adam and AdamW use their fused kernel unless the config sets `fused` or `foreach`.

    `paramwise_cfg` takes:
        lr: Learning rates by module, such as `dict(backbone=1e-5)`. The rest get the optimiser's own.
        decay_vectors: False turns weight decay off for biases and the weights of norms.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        self.wrapper_cfg = {"type": "OptimWrapper", **optim_wrapper_cfg}
        self.optimizer_cfg = dict(self.wrapper_cfg.pop("optimizer"))
        options = dict(paramwise_cfg or {})
        self.rates = dict(options.pop("lr", None) or {})
        self.decay_vectors = options.pop("decay_vectors", True)
        if options:
            raise GroundingError(
                f"optim_wrapper.paramwise_cfg takes `lr` and `decay_vectors`, not `{next(iter(options))}`; "
                "for mmengine's keys, replace the whole optim_wrapper with `_delete_=True`"
            )

    def __call__(self, model: nn.Module) -> OptimWrapper:
        groups = parameter_groups(unwrapped(model), self.rates, self.decay_vectors)
        cfg = {**self.optimizer_cfg, "params": groups}
        if cfg["type"] in ("Adam", "AdamW") and not {"fused", "foreach"} & cfg.keys():
            device = groups[0]["params"][0].device.type
            can_fuse = device == "cuda" or (device == "cpu" and digit_version(torch.__version__)[:2] >= (2, 4))
            cfg["fused" if can_fuse else "foreach"] = True
        wrapper = OPTIM_WRAPPERS.build(self.wrapper_cfg, default_args={"optimizer": OPTIMIZERS.build(cfg)})
        wrapper.group_names = set(self.rates)  # with those of frozen modules, which have no group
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
