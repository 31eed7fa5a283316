"""The blocks that transformers are made of."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def sine_code(values: Tensor, dims: int, temperature: float = 10000) -> Tensor:
    """(..., K) values between 0 and 1 as (..., K * dims) sines and cosines."""
    steps = torch.arange(dims // 2, device=values.device, dtype=torch.float32)
    angles = values[..., None] * (2 * math.pi / temperature ** (2 * steps / dims))
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def mlp(*widths: int, start_small: bool = False) -> nn.Sequential:
    """Linear layers with ReLU between them. `start_small` makes the first outputs nearly zero."""
    layers: list[nn.Module] = []
    for width_in, width_out in pairwise(widths):
        last = nn.Linear(width_in, width_out)
        layers += [last, nn.ReLU(inplace=True)]
    if start_small:
        nn.init.normal_(last.weight, std=1e-3)
        nn.init.zeros_(last.bias)
    return nn.Sequential(*layers[:-1])


def projection(width_in: int, width_out: int, bias: bool = True) -> nn.Linear:
    """A linear layer initialised as DETR's transformer is."""
    layer = nn.Linear(width_in, width_out, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def run_layer(layer: Callable[..., Any], recompute: bool, *inputs: Any) -> Any:
    """Call a layer, recomputing it in the backward pass if asked. It gets gradients even from frozen inputs."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)


def split_heads(values: Tensor, num_heads: int) -> Tensor:
    """(B, L, C) as (B, heads, L, C / heads)."""
    return values.reshape(*values.shape[:2], num_heads, values.shape[2] // num_heads).transpose(1, 2)


def zero_at_random(values: Tensor, rate: float) -> Tensor:
    """Dropout on a CPU, without its scaling. NumPy draws a mask ten times as fast as PyTorch, which gives the seed."""
    count = values.numel()
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return values.where(torch.from_numpy(bits >= round(rate * 2**16)).view(values.shape), 0)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """(B, L, C) from (B, heads, L, D) inputs. `mask` is True where a key is visible, or a bias."""
    # On a CPU, PyTorch's fused kernel has no dropout, and its gradient in bfloat16 is slower than in float32.
    if query.is_cpu and query.requires_grad and (dropout or query.dtype == torch.bfloat16):
        scores = query * query.shape[-1] ** -0.5 @ key.transpose(2, 3)
        if mask is not None:
            scores += scores.new_zeros(()).where(mask, -torch.inf) if mask.dtype == torch.bool else mask
        weights = scores.softmax(-1)
        mixed = zero_at_random(weights, dropout) @ value / (1 - dropout) if dropout else weights @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Multi-head attention whose projections can be called apart, so that an image's keys serve many captions."""

    def __init__(self, embed_dims: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout = dropout
        self.q_proj = projection(embed_dims, embed_dims)
        self.k_proj = projection(embed_dims, embed_dims, bias=False)  # a bias would cancel in the softmax
        self.v_proj = projection(embed_dims, embed_dims)
        self.out_proj = projection(embed_dims, embed_dims)

    def heads(self, values: Tensor) -> Tensor:
        return split_heads(values, self.num_heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return self.out_proj(attend(query, key, value, mask, self.dropout if self.training else 0.0))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        return self.attend(self.heads(query), self.heads(key), self.heads(value), mask)


def split_projections(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with the `in_proj` tensors of torch's attention as those of `Attention`."""
    split: dict[str, Tensor] = {}
    for key, value in state.items():
        place, found, kind = key.partition("in_proj_")
        if not found:
            split[key] = value
            continue
        split |= {f"{place}{name}_proj.{kind}": part.clone() for name, part in zip("qkv", value.chunk(3), strict=False)}
        split.pop(f"{place}k_proj.bias", None)
    return split


class AddNorm(nn.Module):
    """The residual sum and layer norm that follow each sub-layer."""

    def __init__(self, embed_dims: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(embed_dims)

    def forward(self, tokens: Tensor, update: Tensor) -> Tensor:
        return self.norm(tokens + self.dropout(update))


class FeedForward(nn.Module):
    """The two-layer network of a transformer layer, with its residual and norm."""

    def __init__(self, embed_dims: int, hidden_dims: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = projection(embed_dims, hidden_dims)
        self.fc2 = projection(hidden_dims, embed_dims)
        self.dropout = nn.Dropout(dropout)
        self.add = AddNorm(embed_dims, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.add(tokens, self.fc2(self.dropout(self.fc1(tokens).relu())))


def is_mixed_precision(like: Tensor) -> bool:
    """Whether autocast is on for a tensor's device. A value that is not finite may then be a passing overflow."""
    unit = like.new_ones(1, 1, dtype=torch.float32)
    return (unit @ unit).dtype != torch.float32
