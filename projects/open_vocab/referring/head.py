"""ReSC's rounds over candidate boxes in place of a grid of cells."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.extensions.text_queries import HIDDEN, pick
from mmground.models.layers import FeedForward, mlp
from open_vocab.indexing import indices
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
    members: Callable[[Tensor], Tensor] | None  # from (B, K) `logits` to those that the text means it, if anything fits


class LandmarkReader(nn.Module):
    """For each candidate, how well each landmark's boxes stand in the relation that the words around it name."""

    def __init__(self, embed_dims: int, hidden_dims: int = 32, num_heads: int = 8) -> None:
        super().__init__()
        self.pairs, self.boxes = nn.Linear(layout.PAIR_CLUES, hidden_dims), nn.Linear(4, hidden_dims)
        self.words = nn.Linear(embed_dims, 2 * hidden_dims + 2 * embed_dims)
        self.fits, self.out = nn.Linear(hidden_dims, num_heads), mlp(2 * num_heads, embed_dims, embed_dims)
        self.sizes = [hidden_dims, hidden_dims, embed_dims, embed_dims]

    def forward(self, choices: Choices, landmarks: Tensor, chances: Tensor) -> Tensor:
        """(B, K, C), given the (B, L, C) tokens of the landmarks and the chance that each candidate is a rival."""
        shape = choices.landmark_boxes.shape
        pairs = layout.pair_clues(choices.boxes, choices.landmark_boxes.flatten(1, 2), chances.detach())
        pairs = self.pairs(pairs).reshape(*pairs.shape[:2], shape[1], shape[2], self.sizes[0])  # (B, K, L, M, hidden)
        scale, shift, gate, bias = self.words(landmarks)[:, None].split(self.sizes, -1)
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


class Members(nn.Module):
    """Decides which candidates a text means: the likeliest one, a number of them, or all that fit."""

    def __init__(self, embed_dims: int, num_ranks: int = 6) -> None:
        super().__init__()
        self.wanted, self.sizes = (
            mlp(2 * embed_dims, embed_dims, embed_dims + num_ranks + 3),
            [embed_dims, num_ranks + 3],
        )
        self.logit = mlp(embed_dims + 3, embed_dims, 1, start_small=True)

    def forward(self, states: Tensor, is_rival: Tensor, text: Tensor, logits: Tensor) -> Tensor:
        """(B, K) logits, from the rounds' (B, K, C) states and (B, K) logits, and the text's (B, 2C) features."""
        logits = logits.detach().float()
        odds = torch.logit(logits.softmax(-1).clamp(1e-4, 1 - 1e-4))
        clues = torch.stack([odds, logits - logits.amax(1, keepdim=True), is_rival], -1).clamp(-9, 9) / 3
        ranks = (logits[:, None] > logits[..., None]).sum(-1, keepdim=True)
        has_rank = (ranks == torch.arange(self.sizes[1] - 3, device=ranks.device)).float()
        shift, weights = self.wanted(text)[:, None].split(self.sizes, -1)
        by_text = (torch.cat([has_rank, clues], -1) * weights).sum(-1)
        return (odds + 2 * by_text + self.logit(torch.cat([states + shift, clues], -1))[..., 0]).float()


@MODELS.register_module()
class CandidateRounds(nn.Module):
    """Ranks a subject's candidates in ReSC's rounds, each of which reads some of the words.

    Args:
        in_channels, num_clues: Of the candidates.
        look_dims, dropout: Of the bottleneck for a candidate's appearance, which prevents overfitting.
        sub_query: A `SubQuery` of ReSC.
        word_weight: Of ReSC's two regularisers, which spread the words over the rounds.
        with_sets: A text may mean several candidates, so `Members` decides on each.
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
        with_sets: bool = False,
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
        self.members = Members(embed_dims) if with_sets else None

    def forward(self, choices: Choices, words: Tensor, is_word: Tensor) -> Choice:
        boxes, hidden = choices.boxes, HIDDEN * ~choices.is_real
        related = relations(boxes, boxes)
        ways, measures = layout.beyond(boxes, related), layout.measures(boxes)
        clues = [self.look(choices.features), choices.clues, layout.place_clues(boxes, choices.logits, related)]
        phrases = pick(words, indices(choices.ends[:, :1], 0), choices.ends)
        scale, shift = self.gate(phrases[:, :1]).chunk(2, -1)
        states = self.settle(self.start(torch.cat(clues, -1)) * (1 + scale.tanh()) + shift)
        is_rival = self.is_rival(states)[..., 0].float() + choices.logits + hidden
        states = self.join(states + self.landmarks(choices, phrases[:, 1:], is_rival.sigmoid()))
        weights: list[Tensor] = []
        logits, placed = [], torch.zeros_like(is_rival)
        log_rival = -F.softplus(-is_rival)  # an exported `logsigmoid` would reach minus infinity
        for each in cast(list[Round], self.rounds):
            chances = (is_rival + each.is_rival(states)[..., 0]).sigmoid()
            with torch.autocast(boxes.device.type, enabled=False):
                rivals = layout.rival_clues(chances.float(), ways, measures)
            weights.append(self.sub_query(RoundState(words, is_word, states.transpose(1, 2)[..., None], list(weights))))
            states, gain = each(states, rivals, sub_query_feature(weights[-1], words))
            placed = placed + gain
            logits.append(log_rival + placed + self.score(states)[..., 0])
        shares = logits[-1].detach().softmax(-1)[..., None]
        chosen = (shares * torch.cat([states, choices.clues[..., :1]], -1)).sum(1)
        exists, attention = self.exists(chosen)[:, 0].float(), torch.stack(weights, 1).float()
        among_rivals = log_rival.softmax(-1)
        offsets = placed - (among_rivals * placed).sum(-1, keepdim=True)
        spread = (among_rivals * offsets.square()).sum(-1).detach().sqrt()
        text = torch.cat([words[:, 0], phrases[:, 0]], -1)
        members = partial(self.members, states, is_rival.detach(), text) if self.members else None
        return Choice(torch.stack(logits, 1), exists, is_rival, attention, spread, members)

    def loss(
        self, choice: Choice, choices: Choices, truth: Tensor, rivals: Tensor, is_word: Tensor
    ) -> dict[str, Tensor]:
        """`truth` and `rivals` are (B, N, 4) boxes. With sets, a text means all of its boxes, and else any one of them.

        A box that is no candidate gives no loss.
        """
        fits = ((bbox_overlaps(choices.boxes, truth) - 0.4) / 0.3).clamp(0, 1) * choices.is_real[..., None]
        is_true = truth[..., 2] > 0
        wanted = fits if self.members else fits.amax(-1, keepdim=True) * is_true[:, None]
        best, count = wanted.amax(1), is_true.sum(1, keepdim=True).clamp(min=1)  # (B, N) and (B, 1)
        log_targets = (wanted / best.clamp(min=1e-3)[:, None] + 1e-9).log()
        hits = (choice.logits.log_softmax(-1)[..., None] + log_targets[:, None]).logsumexp(2)
        errors = -(hits * (best / count)[:, None]).sum(-1).mean(0)
        overlaps = bbox_overlaps(choices.boxes, rivals) * choices.is_real[..., None]
        stands_for_one = ((overlaps > 0.5) & (overlaps == overlaps.amax(1, keepdim=True))).any(-1).float()
        is_known = (rivals[:, :1, 2] > 0) & choices.is_real
        words = diversity_loss(choice.word_attention) + coverage_loss(choice.word_attention, is_word)
        is_there, is_found = is_true[:, 0], best.amax(1)
        exists = F.binary_cross_entropy_with_logits(choice.exists, is_there.float(), torch.where(is_there, is_found, 1))
        losses = {
            "loss_choice": errors[-1] + 0.2 * errors[:-1].sum(),
            "loss_exists": exists,
            "loss_rivals": 3 * F.binary_cross_entropy_with_logits(choice.is_rival, stands_for_one, is_known.float()),
            "loss_words": self.word_weight * words.mean(),
        }
        if choice.members is not None:  # of the candidates that fit a box, the likeliest stands for it
            ranked = (fits > 1 / 3) * (choice.logits[:, -1].detach().softmax(-1)[..., None] + 1e-6)
            is_meant = ((ranked > 0) & (ranked == ranked.amax(1, keepdim=True))).any(-1)
            weights = (choices.is_real & is_meant.any(1, keepdim=True)).float()
            members = choice.members(choice.logits[:, -1])
            losses["loss_members"] = 6 * F.binary_cross_entropy_with_logits(members, is_meant.float(), weights)
        return losses
