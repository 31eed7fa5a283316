"""Many small regularised linear models over the same rows, each a column of one matrix."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_STEPS, _MEMORY, _HALVINGS = 30, 10, 5


def minimise(loss: Callable[[Tensor], tuple[Tensor, Tensor]], weights: Tensor) -> Tensor:
    """L-BFGS for each column of the (D, M) `weights`. `loss` gives the (M,) losses and their gradients.

    torch's optimiser would solve their sum, in which one column's steps depend on the others.
    """
    value, gradient = loss(weights)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    for _ in range(_STEPS):
        direction, length = _direction(gradient, history), torch.ones_like(value)
        for _ in range(_HALVINGS):
            step = -length * direction
            new_value, new_gradient = loss(weights + step)
            if not (is_worse := ~(new_value <= value + 1e-4 * value.abs())).any():
                break
            length = torch.where(is_worse, length / 4, length)
        step, change = (torch.where(is_worse, 0, each) for each in (step, new_gradient - gradient))
        curvature = (step * change).sum(0)
        history = [*history[1 - _MEMORY :], (step, change, torch.where(curvature > 1e-9, 1 / curvature, 0))]
        weights, value, gradient = weights + step, torch.where(is_worse, value, new_value), gradient + change
    return weights


def _direction(gradient: Tensor, history: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    direction, shares = gradient.clone(), []
    for step, change, inverse in reversed(history):
        shares.append(inverse * (step * direction).sum(0))
        direction -= shares[-1] * change
    scale = 1 / gradient.norm(dim=0).clamp(min=1)
    for _, change, inverse in history[-1:]:
        scale = torch.where(inverse > 0, 1 / (inverse * change.square().sum(0)), scale / 100).clamp(max=100)
    direction *= scale
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        direction += step * (share - inverse * (change * direction).sum(0))
    return direction


def ridge(inputs: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """(D, M) least squares for (R, D) `inputs`, with (R, M) `targets` and `weights`."""

    def loss(solution: Tensor) -> tuple[Tensor, Tensor]:
        errors = (solution.T @ inputs.T).T - targets
        value = (weights * errors.square()).sum(0) + penalty * solution.square().sum(0)
        return value / 2, ((weights * errors).T @ inputs).T + penalty * solution

    return minimise(loss, inputs.new_zeros(inputs.shape[1], targets.shape[1]))


def logistic(
    inputs: Tensor, extras: Tensor, prior: Tensor, positive: Tensor, negative: Tensor, marked: Tensor, penalties: Tensor
) -> Tensor:
    """(D + E, M) logistic regressions: weights of the (R, D) `inputs`, and of each column's `extras`.

    Args:
        extras: (E, R, M) inputs that differ from column to column.
        prior: (R, M) what is added to the logit.
        positive, negative: (R, M) the weight of each row as an example for the column, and against it.
        marked: (R, M) the chance that the row would be a positive example if it showed the object. Under 1, a row
            that clearly does hardly counts against it (Elkan and Noto, 2008).
        penalties: (D + E, M) on the squared weights.
    """

    def loss(solution: Tensor) -> tuple[Tensor, Tensor]:
        logits = inputs @ solution[: -len(extras)] + (extras * solution[-len(extras) :, None]).sum(0) + prior
        chance, rest = logits.sigmoid(), (-logits).sigmoid()
        unmarked = (rest + (1 - marked) * chance).clamp(min=1e-30)
        value = (-positive * F.logsigmoid(logits) - negative * unmarked.log()).sum(0)
        pull = rest * (negative * marked * chance / unmarked - positive)
        gradient = torch.cat([(pull.T @ inputs).T, (pull * extras).sum(1)])
        return value + (penalties * solution.square()).sum(0) / 2, gradient + penalties * solution

    return minimise(loss, torch.zeros_like(penalties))
