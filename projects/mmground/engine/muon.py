"""Muon (Jordan et al., 2024), which makes the small models learn in fewer steps than AdamW does."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each (..., rows, columns) matrix towards 1, by Newton-Schulz iterations."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.Optimizer):
    """Muon for large weight matrices and AdamW for the rest. Both sides of a large one reach `min_side`.

    PyTorch's own Muon computes in bfloat16, which many CPUs run a hundred times slower than float32.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
        min_side: int = 32,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas})
        self.min_side = min_side

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                if parameter.dim() > 1 and min(parameter.shape[:2]) >= self.min_side:
                    by_shape[parameter.shape].append(parameter)
                else:
                    self._adam(parameter, group)
            for parameters in by_shape.values():
                self._muon(parameters, group)
        return loss

    def _muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        directions = []
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            if not state:
                state["average"] = torch.zeros_like(parameter)
            state["average"].lerp_(gradient, 1 - group["momentum"])
            directions.append(state["average"].lerp(gradient, 1 - group["momentum"]).flatten(1))
        updates = orthogonalise(torch.stack(directions))
        rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5  # a step as large as AdamW's
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.sub_(update.reshape(parameter.shape), alpha=rate)

    def _adam(self, parameter: Tensor, group: dict[str, Any]) -> None:
        state, gradient, (beta1, beta2) = self.state[parameter], parameter.grad, group["betas"]
        if not state:
            state.update(step=0, average=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
        state["step"] += 1
        state["average"].lerp_(gradient, 1 - beta1)
        state["square"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (state["square"] / (1 - beta2 ** state["step"])).sqrt_().add_(1e-8)
        parameter.addcdiv_(state["average"], spread, value=-group["lr"] / (1 - beta1 ** state["step"]))
