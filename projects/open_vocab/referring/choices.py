"""The frozen detector's boxes for an expression: candidates for its subject, and a few for each landmark."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.extensions.text_queries import HIDDEN, pick
from mmground.models import ImageFeatures, TextFeatures
from open_vocab.candidates import Matched, distinct_boxes
from open_vocab.indexing import indices
from open_vocab.phrase_finder import PhraseFinder, span_masks
from open_vocab.referring.parser import Parsed

_COLOURED = ("shirt", "car", "cup", "bag", "dog")  # a colour's vector is what its word adds to these, on average
_DUPLICATE = -25  # `distinct_boxes` puts a duplicate or hidden box below this logit


class Choices(NamedTuple):
    """K candidates for each of B expressions, and M boxes for each of L landmarks."""

    boxes: Tensor  # (B, K, 4) xyxy fractions
    is_real: Tensor  # (B, K)
    logits: Tensor  # (B, K) the frozen detector's, less the best one
    clues: Tensor  # (B, K, `num_clues`)
    features: Tensor  # (B, K, C)
    ends: Tensor  # (B, 1 + L) the last token of the subject and of each landmark
    landmark_boxes: Tensor  # (B, L, M, 4)
    landmark_clues: Tensor  # (B, L, M, 4), of which the first is the scaled logit
    is_landmark: Tensor  # (B, L)


def _scaled(logits: Tensor) -> Tensor:
    return logits.clamp(min=-10) / 2 + 1.5


@MODELS.register_module()
class CandidateFinder(nn.Module):
    """Gets the frozen detector's boxes for an expression's subject and landmarks, without trained weights.

    Args:
        people: Words that also propose boxes when the subject is a person. "Person" alone finds few.
        anything: Those for a subject that is neither named nor a person, as in "the left one".
        colours: Words whose fit to each box is measured by itself, since a phrase's logit shows it only faintly.
    """

    probes: Tensor
    colour_ids: Tensor

    def __init__(
        self,
        parser: PhraseFinder,
        people: Sequence[str],
        anything: Sequence[str],
        colours: Sequence[str],
        num_candidates: int = 16,
        num_landmarks: int = 3,
        boxes_per_landmark: int = 6,
    ) -> None:
        super().__init__()
        self.people, self.anything, self.colours = list(people), list(anything), list(colours)
        self.num_candidates, self.num_landmarks = num_candidates, num_landmarks
        self.boxes_per_landmark = boxes_per_landmark
        self.sizes = [len(people), len(anything), len(colours)]
        self.num_clues = 10 + len(people) + len(colours)
        self.register_buffer("probes", torch.zeros(sum(self.sizes), parser.phrase_encoder.out_channels))
        ids = [parser.tokenizer.backend.encode(colour).ids[-2] for colour in colours]
        self.register_buffer("colour_ids", torch.tensor(ids), persistent=False)

    def encode_words(self, parser: PhraseFinder) -> None:
        """Fill `probes`, which a checkpoint then keeps."""
        phrases = [f"{colour} {noun}" for colour in self.colours for noun in _COLOURED]
        colours = parser.vectors_of(phrases).unflatten(0, (len(self.colours), -1)).mean(1)
        self.probes.copy_(torch.cat([parser.vectors_of(self.people + self.anything), colours - colours.mean(0)]))

    @torch.no_grad()
    def forward(
        self,
        images: ImageFeatures,
        texts: TextFeatures,
        parsed: Parsed,
        match: Callable[[ImageFeatures, Tensor], Matched],
        given: Tensor | None = None,
    ) -> Choices:
        """`given` (N, 4, H, W) is another detector's xyxy box that each cell stands for, or 0 where it has none."""
        assert texts.ids is not None
        count, every = self.num_landmarks, indices(texts.ids[:, :1], 0)
        rows = every[:, 0] if images.index is None else images.index
        earliness = (parsed.end_logits > 0) * (1 - parsed.subject) / (indices(texts.ids, 1) + 1)
        marks, ends = F.pad(earliness, (0, count)).topk(count)
        ends = torch.cat([parsed.subject.argmax(1, keepdim=True), ends * (marks > 0)], 1)  # (B, 1 + L)
        in_phrase = span_masks(ends, parsed.lengths.gather(1, ends), texts.ids)
        in_phrase = in_phrase & (parsed.subject[:, None] < 0.5)  # "an orange" names no colour
        is_said = in_phrase.float() @ (texts.ids[..., None] == self.colour_ids).float() > 0  # (B, 1 + L, colours)

        matched = match(
            images.of_texts(every.expand_as(ends).flatten()), pick(parsed.vectors, every, ends).flatten(0, 1)
        )
        logits, found = (part.reshape(-1, 1 + count, *part.shape[1:]) for part in matched)
        features, keys = (level.flatten(2).transpose(1, 2) for level in images.maps[:2])
        people, anything, colours = (keys.float() @ self.probes.T).split(self.sizes, -1)
        hidden = HIDDEN * images.is_padding[0].flatten(1)[rows] if images.is_padding else torch.zeros_like(logits[:, 0])
        person, is_named = parsed.person.gather(1, ends[:, :1]), ends[:, :1] > 0
        named = torch.where(is_named, logits[:, 0], anything.amax(-1)[rows] + (1.001 - person).log() + 1)
        proposed = torch.maximum(named, people.amax(-1)[rows] + 3 * (person + 1e-3).log()) + hidden
        given = torch.zeros_like(found[:, 0]) if given is None else given.float().flatten(2).transpose(1, 2)[rows]
        is_given = given[..., 2] > 0
        has_given = is_given.any(1, keepdim=True)
        proposed = proposed.masked_fill(has_given & ~is_given, HIDDEN)
        offered = Matched(proposed, torch.where(has_given[..., None], given, found[:, 0]))
        cells, values, boxes = distinct_boxes(offered, self.num_candidates, 3 * self.num_candidates, 0.6)
        boxes = torch.where(has_given[..., None], pick(given, every, cells), boxes)

        def colour_clues(cells: Tensor, is_said: Tensor) -> tuple[Tensor, Tensor]:
            """Each colour's fit, and two clues: whether the phrase names any, and how well the best of those fits."""
            fits = pick(colours, rows.reshape(-1, *[1] * (cells.dim() - 1)), cells)
            behind = (fits - fits.amax(-1, keepdim=True)).masked_fill(~is_said[..., None, :], -4).amax(-1)
            any_said = is_said.any(-1, keepdim=True).float().expand_as(behind)
            return fits, torch.stack([any_said, any_said * (behind.clamp(min=-4) + 0.5)], -1)

        at_cells, humans = named.gather(1, cells), pick(people, rows[:, None], cells)
        best, human = values[:, :1], humans.amax(-1)
        clues = [_scaled(values), _scaled(best), (values - best).exp(), _scaled(at_cells), _scaled(human)]
        clues += [(at_cells - at_cells.amax(1, keepdim=True)).clamp(min=-6) / 2, person, is_named.float()]
        clues = [each.expand_as(values)[..., None] for each in clues]
        clues += [(humans - human[..., None]) * person[..., None] / 2, *colour_clues(cells, is_said[:, 0])]

        marked = Matched(logits[:, 1:].flatten(0, 1), found[:, 1:].flatten(0, 1))
        mark_cells, mark_logits, mark_boxes = (
            part.reshape(-1, count, *part.shape[1:])
            for part in distinct_boxes(marked, self.boxes_per_landmark, 12, 0.6)
        )
        strengths = torch.stack([_scaled(mark_logits), (mark_logits - mark_logits[..., :1]).clamp(min=-6) / 2], -1)
        return Choices(
            boxes=boxes,
            is_real=values > _DUPLICATE,
            logits=(values - best).clamp(min=-8),
            clues=torch.cat(clues, -1),
            features=pick(features, rows[:, None], cells),
            ends=ends,
            landmark_boxes=mark_boxes,
            landmark_clues=torch.cat([strengths, colour_clues(mark_cells, is_said[:, 1:])[1]], -1),
            is_landmark=marks > 0,
        )
