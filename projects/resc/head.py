"""ReSC's head: word features, rounds and the grounding module of section 3.3."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch import Tensor, nn
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from resc.base_head import OneBoxHead
from resc.layers import ConvLSTM, PointwiseConv, conv_block, pointwise
from resc.losses import coverage_loss, diversity_loss


@dataclass
class HeadOutput:
    """What a head computes for B texts."""

    maps: list[Tensor]  # (B, 5A, H, W) for each level
    word_attention: Tensor  # (B, K, T)
    round_logits: list[Tensor] = field(default_factory=list)  # (B, H, W) for each round, when asked for


def cell_logits(head_map: Tensor) -> Tensor:
    """(B, H, W): the confidence of each cell of a head map, over all of its anchors."""
    return head_map[:, 4::5].logsumexp(1)


@MODELS.register_module()
class ReSCHead(OneBoxHead):
    """ReSC's rounds and grounding module: from a visual feature and word features to a box for each text.

    It works under any detector; see `OneBoxHead` for `loss` and `predict`.

    Args:
        boxes: What the output channels mean: `AnchorBoxes`, the default type, or `DenseBoxes`.
        embed_dims, text_dims: The widths of the neck's map and of the text encoder's output.
        rounds: Arguments of `RecursiveFusion`.
        text_hidden_dims, text_dropout: Of the two layers that map the words; the width defaults to `embed_dims`.
        l2_normalize: Give each word feature unit length, as the authors' code does.
        conv_lstm: Run a ConvLSTM over the rounds' outputs (ReSC-Large).
        hidden_dims, norm: Of the first layer of the grounding module; the width defaults to half of `embed_dims`.
        diversity_weight, coverage_weight: Of Eq. 2; 0.125 in the authors' code and 1 in the paper.
        round_heads: Learn the heat maps of the earlier rounds with a linear head each. "detached" heads only watch;
            the loss of "supervised" ones also trains the rounds. With None, heat maps come from the final head.
    """

    def __init__(
        self,
        boxes: dict[str, Any],
        embed_dims: int = 512,
        text_dims: int = 768,
        rounds: dict[str, Any] | None = None,
        text_hidden_dims: int | None = None,
        text_dropout: float = 0.1,
        l2_normalize: bool = True,
        conv_lstm: bool = False,
        hidden_dims: int | None = None,
        norm: str | None = "BN",
        diversity_weight: float = 0.125,
        coverage_weight: float = 0.125,
        round_heads: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if round_heads not in (None, "detached", "supervised"):
            raise GroundingError(f"ReSCHead: round_heads is None, 'detached' or 'supervised', not {round_heads!r}")
        self.boxes = TASK_UTILS.build({"type": "AnchorBoxes", **boxes})
        self.num_levels = 1
        self.l2_normalize = l2_normalize
        self.diversity_weight = diversity_weight
        self.coverage_weight = coverage_weight
        self.detach_round_heads = round_heads == "detached"
        text_hidden_dims = text_hidden_dims or embed_dims
        self.word_mapping = nn.Sequential(
            nn.Linear(text_dims, text_hidden_dims),
            nn.ReLU(),
            nn.Dropout(text_dropout),
            nn.Linear(text_hidden_dims, embed_dims),
            nn.ReLU(),
        )
        self.rounds = MODELS.build({"type": "RecursiveFusion", "embed_dims": embed_dims, **(rounds or {})})
        self.conv_lstm = ConvLSTM(embed_dims) if conv_lstm else None
        if self.rounds.per_word and (conv_lstm or round_heads):
            raise GroundingError("ReSCHead: one round per word goes with neither conv_lstm nor round_heads")
        hidden_dims = hidden_dims or embed_dims // 2
        self.output = nn.Sequential(
            conv_block(embed_dims, hidden_dims, norm=norm), PointwiseConv(hidden_dims, 5 * self.boxes.num_slots)
        )
        count = len(self.rounds.fusions) - 1 if round_heads else 0
        self.round_heads = nn.ParameterList(torch.zeros(embed_dims) for _ in range(count))

    def forward(self, images: ImageFeatures, texts: TextFeatures, with_rounds: bool = False) -> HeadOutput:
        """Return the raw head map and the word attention of B texts; `with_rounds` adds each round's heat map."""
        words = self.word_mapping(texts.features)
        if self.l2_normalize:
            words = F.normalize(words, dim=-1, eps=1e-6)
        rounds = self.rounds(images.maps[0], words, texts.is_word, images.index)
        states = rounds.maps if self.conv_lstm is None else self.conv_lstm(rounds.maps)
        head_map = self.output(states[-1])
        logits = [*self._earlier_logits(states[:-1]), cell_logits(head_map)] if with_rounds else []
        return HeadOutput([head_map], rounds.word_attention, logits)

    def text_losses(self, images: ImageFeatures, texts: TextFeatures, boxes: Tensor) -> dict[str, Tensor]:
        output = self(images, texts, with_rounds=bool(self.round_heads))
        box_losses = self.boxes.loss(output.maps, boxes)
        losses = {"loss_conf": box_losses.confidence, "loss_bbox": box_losses.box}
        attention = output.word_attention.float()
        if self.diversity_weight:
            losses["loss_div"] = self.diversity_weight * diversity_loss(attention)
        if self.coverage_weight:
            losses["loss_cover"] = self.coverage_weight * coverage_loss(attention, texts.is_word)
        if self.round_heads:
            target = box_losses.slot_target.unflatten(1, (-1, self.boxes.num_slots)).sum(-1)
            log_heat = torch.stack(output.round_logits[:-1]).flatten(2).float().log_softmax(-1)
            losses["loss_rounds"] = -(log_heat * target).sum(-1).mean(0)
        return losses

    def _earlier_logits(self, states: Sequence[Tensor]) -> list[Tensor]:
        if not self.round_heads:
            return [cell_logits(self.output(state)) for state in states]
        inputs = [state.detach() if self.detach_round_heads else state for state in states]
        return [pointwise(state, weight[None])[:, 0] for state, weight in zip(inputs, self.round_heads, strict=True)]
