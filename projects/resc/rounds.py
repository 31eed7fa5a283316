"""The recursion of Figure 3, as a block that fits after any backbone."""

from dataclasses import dataclass
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.models.features import per_text
from resc.sub_query import RoundState


@dataclass
class FusionOutput:
    """The result of K rounds."""

    maps: list[Tensor]  # (B, C, H, W) after each round; the last is v(K)
    word_attention: Tensor  # (B, K, T), averaged over the cells where each has its own


@MODELS.register_module()
class RecursiveFusion(nn.Module):
    """Alternately construct a sub-query and change the visual feature with it.

    Args:
        embed_dims: The width of the visual feature and of the word features.
        num_rounds: K. A sub-query module with one round per word ignores it, and its rounds share their weights.
        sub_query: A `SubQuery`; `SubQueryLearner` by default.
        fusion: The fusion module of each round; `SubQueryModulation` by default.
        refine: f2; `ConvRefine` by default.
        refine_last: Apply f2 after the last round too, as Eq. 3 does and the authors' code does not.
    """

    def __init__(
        self,
        embed_dims: int = 512,
        num_rounds: int = 3,
        sub_query: dict[str, Any] | None = None,
        fusion: dict[str, Any] | None = None,
        refine: dict[str, Any] | None = None,
        refine_last: bool = False,
    ) -> None:
        super().__init__()
        if num_rounds < 1:
            raise GroundingError(f"RecursiveFusion: num_rounds must be at least 1, not {num_rounds}")
        width = {"embed_dims": embed_dims}
        self.sub_query = MODELS.build(
            {"type": "SubQueryLearner", **width, "num_rounds": num_rounds, **(sub_query or {})}
        )
        self.per_word = self.sub_query.one_round_per_word
        self.refine_last = refine_last or self.per_word
        count = 1 if self.per_word else num_rounds
        self.fusions: Any = nn.ModuleList(
            MODELS.build({"type": "SubQueryModulation", **width, **(fusion or {})}) for _ in range(count)
        )
        self.refines = nn.ModuleList(
            MODELS.build({"type": "ConvRefine", **width, **(refine or {})}) for _ in range(count - 1 + self.refine_last)
        )

    def forward(
        self, visual: Tensor, words: Tensor, is_word: Tensor, image_index: Tensor | None = None
    ) -> FusionOutput:
        """Fuse maps with texts.

        Args:
            visual: (N, C, H, W).
            words: (B, T, C).
            is_word: (B, T), False on padding and special tokens.
            image_index: (B,) the image of each text; None when text i belongs to image i.

        Returns:
            The map after each round, and each round's word weights.
        """
        if self.per_word:
            return self._word_by_word(per_text(visual.contiguous(), image_index), words, is_word)
        weights: list[Tensor] = []
        maps = []
        visual = visual.contiguous()
        for step, fusion in enumerate(self.fusions):
            prepared = fusion.prepare(visual)
            if step == 0:
                visual, prepared = per_text(visual, image_index), per_text(prepared.contiguous(), image_index)
            weights.append(self.sub_query(RoundState(words, is_word, visual, list(weights))))
            fused = fusion(visual, prepared, sub_query_feature(weights[-1], words))
            visual = self.refines[step](fused) if step < len(self.refines) else fused
            maps.append(visual if self.refine_last else fused)
        return FusionOutput(maps, torch.stack([each if each.dim() == 2 else each.mean((1, 2)) for each in weights], 1))

    def _word_by_word(self, visual: Tensor, words: Tensor, is_word: Tensor) -> FusionOutput:
        """A text sits out the rounds after its last word, so that the rest of the batch cannot change its result."""
        if torch.jit.is_tracing():
            raise GroundingError("one round per word cannot be written as ONNX: the number of rounds follows the text")
        fusion, lengths = self.fusions[0], is_word.sum(-1)
        weights: list[Tensor] = []
        maps = []
        steps = lengths.max()
        if self.training:  # SyncBN needs as many calls on every rank, and takes one without rows
            all_reduce(steps, "max")
        for step in range(int(steps)):
            weights.append(self.sub_query(RoundState(words, is_word, visual, list(weights))))
            rows = (lengths > step).nonzero()[:, 0]
            active = per_text(visual, rows)
            fused = fusion(active, fusion.prepare(active), sub_query_feature(weights[-1], words)[rows])
            visual = visual.index_put((rows,), self.refines[0](fused).to(visual.dtype))
            maps.append(visual)
        return FusionOutput(maps, torch.stack(weights, 1))


def sub_query_feature(weights: Tensor, words: Tensor) -> Tensor:
    """q, the weighted sum of the (B, T, C) words: (B, 1, 1, C), or (B, H, W, C) for weights of shape (B, H, W, T)."""
    if weights.dim() == 2:
        return (weights[:, None] @ words)[:, None]
    return torch.einsum("bhwt,btc->bhwc", weights, words)
