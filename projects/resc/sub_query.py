"""How a round weighs the words: the sub-query learner (section 3.1) and the other rows of Table 3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmground.errors import GroundingError


@dataclass
class RoundState:
    """The input of a `SubQuery` in one round."""

    words: Tensor  # (B, T, C) the word features s
    is_word: Tensor  # (B, T) False on padding and special tokens
    visual: Tensor  # (B, C, H, W) the text-conditional visual feature that enters the round
    earlier: list[Tensor]  # what the module returned in the rounds before; its length is this round's index


class SubQuery(nn.Module):
    """The base class of a sub-query module, whose `forward` maps a `RoundState` to the round's word weights.

    Those are (B, T), or (B, H, W, T) where each cell has its own.
    """

    one_round_per_word = False

    def __init__(self, embed_dims: int, num_rounds: int) -> None:
        super().__init__()


def masked_softmax(scores: Tensor, is_word: Tensor) -> Tensor:
    """Softmax over the last axis in which only words take part."""
    return scores.masked_fill(~is_word, torch.finfo(scores.dtype).min).softmax(-1)


def unread_share(earlier: Sequence[Tensor], rule: str) -> Tensor:
    """The history vector h: 1 - min(sum of earlier weights, 1) in the paper, 1 - their maximum in the authors' code."""
    stacked = torch.stack(list(earlier))
    return 1 - (stacked.amax(0) if rule == "max" else stacked.sum(0).clamp(max=1))


class WordScorer(nn.Module):
    """The two layers of Eq. 1."""

    def __init__(self, embed_dims: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(embed_dims, embed_dims // 2)
        self.score = nn.Linear(embed_dims // 2, 1)

    def forward(self, evidence: Tensor) -> Tensor:
        return self.score(self.hidden(evidence).tanh())[..., 0]


@MODELS.register_module()
class SubQueryLearner(SubQuery):
    """The paper's sub-query learner (Eq. 1): it weighs the words by the image and by what is still unread.

    Args:
        history: "max" as in the authors' code, or "sum" as in the paper.
        logit_scale: The factor before the softmax: 10 in the authors' code, 1 in the paper.
    """

    def __init__(self, embed_dims: int, num_rounds: int, history: str = "max", logit_scale: float = 10.0) -> None:
        super().__init__(embed_dims, num_rounds)
        if history not in ("max", "sum"):
            raise GroundingError(f"{type(self).__name__}: history is 'max' or 'sum', not {history!r}")
        self.history = history
        self.logit_scale = logit_scale
        self.scorers = nn.ModuleList(WordScorer(embed_dims) for _ in range(num_rounds))

    def forward(self, state: RoundState) -> Tensor:
        height, width = state.visual.shape[-2:]
        evidence = state.visual.sum((2, 3), dtype=torch.float32)[:, None] / (height * width) * state.words
        if state.earlier:
            evidence = evidence * unread_share(state.earlier, self.history)[..., None]
        scores = self.scorers[len(state.earlier)](evidence.to(state.words.dtype))
        return masked_softmax(self.logit_scale * scores, state.is_word)


@MODELS.register_module()
class SpatialSubQuery(SubQueryLearner):
    """The "spatial-independent" ablation of Table 3: Eq. 1 for each cell, with that cell's own feature."""

    def forward(self, state: RoundState) -> Tensor:
        scorer = cast(WordScorer, self.scorers[len(state.earlier)])
        # W(v * s) = (W * s)v, which spares a tensor of cells x words x channels.
        hidden = torch.einsum("bchw,btdc->bhwtd", state.visual, state.words[:, :, None] * scorer.hidden.weight)
        if state.earlier:
            hidden = hidden * unread_share(state.earlier, self.history)[..., None]
        scores = scorer.score((hidden + scorer.hidden.bias).tanh())[..., 0]
        return masked_softmax(self.logit_scale * scores, state.is_word[:, None, None])


@MODELS.register_module()
class AverageSubQuery(SubQuery):
    """The "average vector" ablation of Table 3: all words weigh the same."""

    def forward(self, state: RoundState) -> Tensor:
        weights = state.is_word.to(state.words.dtype)
        return weights / weights.sum(-1, keepdim=True)


@MODELS.register_module()
class PerWordSubQuery(SubQuery):
    """The "per word" ablation of Table 3: round k reads the k-th word piece alone."""

    one_round_per_word = True

    def forward(self, state: RoundState) -> Tensor:
        is_next = state.is_word & (state.is_word.cumsum(-1) == len(state.earlier) + 1)
        return is_next.to(state.words.dtype)


@MODELS.register_module()
class MultiHeadSubQuery(SubQuery):
    """The "multi-head attention" ablation of Table 3: each round has its own weights, from the words alone."""

    def __init__(self, embed_dims: int, num_rounds: int, logit_scale: float = 10.0) -> None:
        super().__init__(embed_dims, num_rounds)
        self.logit_scale = logit_scale
        self.scorers = nn.ModuleList(WordScorer(embed_dims) for _ in range(num_rounds))

    def forward(self, state: RoundState) -> Tensor:
        return masked_softmax(self.logit_scale * self.scorers[len(state.earlier)](state.words), state.is_word)


@MODELS.register_module()
class SingleHeadSubQuery(MultiHeadSubQuery):
    """The "single-head attention" ablation of Table 3: one set of weights from the words serves every round."""

    def __init__(self, embed_dims: int, num_rounds: int, logit_scale: float = 10.0) -> None:
        super().__init__(embed_dims, 1, logit_scale)

    def forward(self, state: RoundState) -> Tensor:
        return state.earlier[0] if state.earlier else super().forward(state)
