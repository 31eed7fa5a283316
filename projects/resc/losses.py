"""The two regularisers of Eq. 2, for word attention of shape (B, K, T). Each gives a number for each text."""

import torch
from torch import Tensor


def diversity_loss(word_attention: Tensor) -> Tensor:
    """L_div: the squared overlap of the weights, summed over ordered pairs of different rounds."""
    overlap = word_attention @ word_attention.transpose(1, 2)
    same_round = torch.eye(overlap.shape[-1], dtype=torch.bool, device=overlap.device)
    return overlap.masked_fill(same_round, 0).square().sum((1, 2))


def coverage_loss(word_attention: Tensor, is_word: Tensor) -> Tensor:
    """L_cover: how much of the words no round has read."""
    return ((1 - word_attention.sum(1).clamp(max=1)) * is_word).sum(-1)
