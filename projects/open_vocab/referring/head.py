"""ReSC's rounds over candidate boxes in place of a grid of cells."""

from typing import Any, NamedTuple, cast

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.extensions.text_queries import HIDDEN
from mmground.models.layers import FeedForward, mlp
from open_vocab.queries import relations
from open_vocab.referring import layout
from open_vocab.referring.choices import Choices
from resc.fusion import SubQueryModulation
from resc.losses import coverage_loss, diversity_loss
from resc.rounds import sub_query_feature
from resc.sub_query import RoundState


class Choice(NamedTuple):
    """The rounds' outputs for K candidates."""

    logits: Tensor  # (B, rounds, K) after each round
    exists: Tensor  # (B,) the logit that any of them fits
    is_rival: Tensor  # (B, K) the logit that it is one whole object of the subject's kind
    word_attention: Tensor  # (B, rounds, T)
    place_spread: Tensor  # (B,) the standard deviation, over the rivals, of what their places add to their logits


class LandmarkReader(nn.Module):
    """For each candidate, how well each landmark's boxes stand in the relation that the words around it name."""

    def __init__(self, embed_dims: int, hidden_dims: int = 32, num_heads: int = 8) -> None:
        super().__init__()
        self.pairs, self.boxes = nn.Linear(layout.PAIR_CLUES, hidden_dims), nn.Linear(4, hidden_dims)
        self.words = nn.Linear(embed_dims, 2 * hidden_dims + 2 * embed_dims)
        self.fits, self.out = nn.Linear(hidden_dims, num_heads), mlp(2 * num_heads, embed_dims, embed_dims)
        self.sizes = [hidden_dims, hidden_dims, embed_dims, embed_dims]

    def forward(self, choices: Choices, chances: Tensor) -> Tensor:
        """(B, K, C), given the chance that each candidate is a rival."""
        shape = choices.landmark_boxes.shape
        pairs = layout.pair_clues(choices.boxes, choices.landmark_boxes.flatten(1, 2), chances.detach())
        pairs = self.pairs(pairs).reshape(*pairs.shape[:2], shape[1], shape[2], self.sizes[0])  # (B, K, L, M, hidden)
        scale, shift, gate, bias = self.words(choices.landmarks)[:, None].split(self.sizes, -1)
        alone = self.boxes(choices.landmark_clues)[:, None] + shift[..., None, :]
        fits = self.fits(torch.addcmul(alone, pairs, 1 + scale[..., None, :]).relu())
        fits = (fits + choices.landmark_clues[:, None, ..., :1]).max(3).values
        best = (fits + (chances.detach()[..., None, None] + 0.02).log()).max(1, keepdim=True).values
        read = self.out(torch.cat([fits, fits - best], -1)) * gate + bias
        return (read * choices.is_landmark[:, None, :, None]).sum(2)


class Round(nn.Module):
    """Count the rivals on each side of a candidate, and modulate it with a sub-query (Eq. 3 of ReSC)."""

    def __init__(self, embed_dims: int) -> None:
        super().__init__()
        self.is_rival, self.rivals = nn.Linear(embed_dims, 1), nn.Linear(layout.RIVAL_CLUES, embed_dims)
        self.wanted = mlp(embed_dims, embed_dims, layout.RIVAL_CLUES + 10 + 5, start_small=True)
        self.modulation = SubQueryModulation(embed_dims, with_coordinates=False)
        self.refine = FeedForward(embed_dims, 2 * embed_dims, 0.0)

    def forward(self, states: Tensor, clues: Tensor, sub_query: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, K, C) states, and what the sub-query adds to the (B, K) logits for a candidate's place alone."""
        visual = (states + self.rivals(clues)).transpose(1, 2)[..., None]
        fused = self.modulation(visual, self.modulation.prepare(visual), sub_query)
        # A way and a number are read apart, so that "third" need not be learned again for each side.
        weights, ways, numbers = self.wanted(sub_query[:, 0, 0]).float().split([layout.RIVAL_CLUES, 10, 5], -1)
        numbers = (3 * numbers - torch.arange(5, device=numbers.device) / 2).softmax(-1)
        by_count = (layout.counted(clues, numbers) * F.softplus(3 * ways - 3)[:, None]).sum(-1)
        gain = (clues * weights[:, None]).sum(-1) + by_count
        return self.refine(fused[..., 0].transpose(1, 2)), gain


@MODELS.register_module()
class CandidateRounds(nn.Module):
    """Chooses one candidate in ReSC's rounds, each of which reads some of the words.

    Args:
        in_channels, num_clues: Of the candidates.
        look_dims, dropout: Of the bottleneck for a candidate's appearance, which prevents overfitting.
        sub_query: A `SubQuery` of ReSC.
        word_weight: Of ReSC's two regularisers, which spread the words over the rounds.
    """

    def __init__(
        self,
        in_channels: int,
        num_clues: int,
        embed_dims: int = 96,
        num_rounds: int = 3,
        look_dims: int = 24,
        dropout: float = 0.3,
        sub_query: dict[str, Any] | None = None,
        word_weight: float = 0.01,
    ) -> None:
        super().__init__()
        self.word_weight = word_weight
        self.look = nn.Sequential(nn.Dropout(dropout), nn.Linear(in_channels, look_dims), nn.LayerNorm(look_dims))
        self.start = nn.Linear(look_dims + num_clues + layout.PLACE_CLUES, embed_dims)
        self.gate, self.settle = nn.Linear(embed_dims, 2 * embed_dims), FeedForward(embed_dims, 2 * embed_dims, 0.0)
        self.is_rival, self.landmarks = nn.Linear(embed_dims, 1), LandmarkReader(embed_dims)
        self.join = FeedForward(embed_dims, 2 * embed_dims, 0.0)
        learner = {"type": "SubQueryLearner", "logit_scale": 3.0, **(sub_query or {})}
        self.sub_query = MODELS.build({**learner, "embed_dims": embed_dims, "num_rounds": num_rounds})
        self.rounds = nn.ModuleList(Round(embed_dims) for _ in range(num_rounds))
        self.score, self.exists = nn.Linear(embed_dims, 1), mlp(embed_dims + 1, embed_dims, 1)

    def forward(self, choices: Choices, words: Tensor, is_word: Tensor) -> Choice:
        boxes, hidden = choices.boxes, HIDDEN * ~choices.is_real
        related = relations(boxes, boxes)
        ways, measures = layout.beyond(boxes, related), layout.measures(boxes)
        clues = [self.look(choices.features), choices.clues, layout.place_clues(boxes, choices.logits, related)]
        scale, shift = self.gate(choices.subject)[:, None].chunk(2, -1)
        states = self.settle(self.start(torch.cat(clues, -1)) * (1 + scale.tanh()) + shift)
        is_rival = self.is_rival(states)[..., 0].float() + choices.logits + hidden
        states = self.join(states + self.landmarks(choices, is_rival.sigmoid()))
        weights: list[Tensor] = []
        logits, placed = [], torch.zeros_like(is_rival)
        for each in cast(list[Round], self.rounds):
            chances = (is_rival + each.is_rival(states)[..., 0]).sigmoid()
            with torch.autocast(boxes.device.type, enabled=False):
                rivals = layout.rival_clues(chances.float(), ways, measures)
            weights.append(self.sub_query(RoundState(words, is_word, states.transpose(1, 2)[..., None], list(weights))))
            states, gain = each(states, rivals, sub_query_feature(weights[-1], words))
            placed = placed + gain
            logits.append(F.logsigmoid(is_rival) + placed + self.score(states)[..., 0])
        shares = logits[-1].detach().softmax(-1)[..., None]
        chosen = (shares * torch.cat([states, choices.clues[..., :1]], -1)).sum(1)
        exists, attention = self.exists(chosen)[:, 0].float(), torch.stack(weights, 1).float()
        among_rivals = F.logsigmoid(is_rival).softmax(-1)
        offsets = placed - (among_rivals * placed).sum(-1, keepdim=True)
        spread = (among_rivals * offsets.square()).sum(-1).detach().sqrt()
        return Choice(torch.stack(logits, 1), exists, is_rival, attention, spread)

    def loss(
        self, choice: Choice, choices: Choices, truth: Tensor, rivals: Tensor, is_word: Tensor
    ) -> dict[str, Tensor]:
        """`truth` and `rivals` are (B, N, 4) boxes. An expression whose box is no candidate gives no loss."""
        is_right = ((bbox_overlaps(choices.boxes, truth).amax(-1) - 0.4) / 0.3).clamp(0, 1) * choices.is_real
        best, is_there = is_right.amax(1), truth[:, 0, 2] > 0
        log_targets = (is_right / best.clamp(min=1e-3)[:, None] + 1e-9).log()
        hits = (choice.logits.log_softmax(-1) + log_targets[:, None]).logsumexp(-1)
        errors = -(hits * best[:, None]).mean(0)
        overlaps = bbox_overlaps(choices.boxes, rivals) * choices.is_real[..., None]
        stands_for_one = ((overlaps > 0.5) & (overlaps == overlaps.amax(1, keepdim=True))).any(-1).float()
        is_known = (rivals[:, :1, 2] > 0) & choices.is_real
        words = diversity_loss(choice.word_attention) + coverage_loss(choice.word_attention, is_word)
        exists = F.binary_cross_entropy_with_logits(choice.exists, is_there.float(), torch.where(is_there, best, 1))
        return {
            "loss_choice": errors[-1] + 0.2 * errors[:-1].sum(),
            "loss_exists": exists,
            "loss_rivals": 3 * F.binary_cross_entropy_with_logits(choice.is_rival, stands_for_one, is_known.float()),
            "loss_words": self.word_weight * words.mean(),
        }
