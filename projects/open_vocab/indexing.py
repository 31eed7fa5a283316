"""Indexing that holds for any size in an exported graph, where `torch.arange(len(x))` would keep the traced one."""

import torch
from torch import Tensor


def indices(like: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, from 0, in the shape of `like`."""
    return torch.ones_like(like, dtype=torch.long).cumsum(dim) - 1


def rows_or_first(is_wanted: Tensor) -> Tensor:
    """The rows that a (B,) mask marks, and always the first: an exported graph cannot take an empty batch."""
    return (is_wanted | (indices(is_wanted, 0) == 0)).nonzero()[:, 0]


def merged(base: Tensor, other: Tensor, rows: Tensor, is_other: Tensor) -> Tensor:
    """The (B, Q, ...) `base`, replaced by `other` where `is_other`. `other` has only `rows`. Zeros pad Q."""
    base, other = (
        torch.cat([one, torch.zeros_like(one[:, :1]).expand(-1, two.shape[1], *one.shape[2:])[:, one.shape[1] :]], 1)
        for one, two in ((base, other), (other, base))
    )
    return torch.where(is_other.reshape(-1, *[1] * (base.dim() - 1)), base.index_put((rows,), other), base)
