"""Spatial features of candidates: in the image, among each other and against landmarks. Boxes are xyxy fractions."""

import torch
from torch import Tensor

from open_vocab.queries import relations

PLACE_CLUES, RIVAL_CLUES, PAIR_CLUES = 18, 68, 16


def measures(boxes: Tensor) -> Tensor:
    """(B, K, 5): how far to the right, how low, how near, how large and how tall each box is."""
    centres, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=2e-3).log()
    size = sides.sum(-1, keepdim=True)
    return torch.cat([centres, boxes[..., 3:] + 0.08 * size, size / 8, sides[..., 1:] / 4], -1)


def place_clues(boxes: Tensor, logits: Tensor, related: Tensor) -> Tensor:
    """(B, K, `PLACE_CLUES`): a box's position, and whether it duplicates, lies in or holds likely others."""
    values, likely = measures(boxes), logits.exp()[:, None, :, None]
    is_other = (related[..., :1] < 0.999).float()
    overlaps = related[..., :3] * is_other
    better = (overlaps * (logits[:, None] > logits[..., None])[..., None]).amax(2)
    crowded = (overlaps.square() * likely).sum(2).clamp(max=2)
    at_edge = (-40 * torch.cat([boxes[..., :2], 1 - boxes[..., 2:]], -1)).exp()
    centred = 4 * values[..., :2] - 2
    sizes = [4 * values[..., 2:] + values.new_tensor([-2, 2, 1]), (4 * values[..., 3:4]).exp() * 2]
    return torch.cat([centred, centred.abs(), *sizes, at_edge, better, crowded], -1)


def beyond(boxes: Tensor, related: Tensor) -> Tensor:
    """(B, K * 10, K): 1 where another object has more of one of the `measures` than a box, or less."""
    values = measures(boxes).transpose(1, 2)
    more = values[:, None] - values.transpose(1, 2)[..., None]  # (B, K, 5, K)
    is_other = (related[..., 0] < 0.5) & (related[..., 1:3].amax(-1) < 0.98) | (related[..., 0] < 0.3)
    return (torch.cat([more > 0, more < 0], 2) & is_other[:, :, None]).float().flatten(1, 2)


def rival_clues(chances: Tensor, ways: Tensor, values: Tensor) -> Tensor:
    """(B, K, `RIVAL_CLUES`), given the (B, K) chance that each box is a rival, `beyond` and `measures`.

    For each way, they hold the probability that 0, 1, ... or 4 rivals lie beyond a box, which gives "leftmost" and
    "third from the top". That is the Poisson binomial distribution, by Newton's identities over the odds.
    """
    chances = 0.95 * chances
    odds = chances / (1 - chances)
    sums = ways @ torch.stack([(1 - chances).log(), odds, odds**2, odds**3, odds**4], -1)
    log_none, *powers = sums.reshape(*chances.shape, 10, 5).unbind(-1)
    counts = [torch.ones_like(log_none)]
    for number in range(1, 5):
        counts.append(torch.stack([(-1) ** n * counts[-1 - n] * powers[n] for n in range(number)]).mean(0))
    exactly = (torch.cat(counts, -1) * log_none.exp().repeat(1, 1, 5)).clamp(0, 1)
    weights = (chances / (chances.sum(1, keepdim=True) + 1e-3))[..., None]
    offsets = values - (weights * values).sum(1, keepdim=True)
    offsets = (offsets / ((weights * offsets.square()).sum(1, keepdim=True) + 2e-3).sqrt()).clamp(-3, 3)
    return torch.cat([2 * exactly, log_none.clamp(min=-8) / 3, offsets, offsets[..., :2].abs(), chances[..., None]], -1)


def counted(clues: Tensor, numbers: Tensor) -> Tensor:
    """(B, K, 10): for each way, the log-probability of a number of rivals beyond a box, given (B, 5) shares."""
    return ((clues[..., :50].reshape(*clues.shape[:2], 5, 10) * numbers[:, None, :, None]).sum(2) / 2 + 0.01).log()


def pair_clues(boxes: Tensor, landmarks: Tensor, chances: Tensor) -> Tensor:
    """(B, K, M, `PAIR_CLUES`) for (B, K, 4) candidates and (B, M, 4) landmarks."""
    related, box, other = relations(boxes, landmarks), boxes[:, :, None], landmarks[:, None]
    offsets = (other[..., :2] + other[..., 2:] - box[..., :2] - box[..., 2:]) / 2
    gaps = torch.maximum(other[..., :2] - box[..., 2:], box[..., :2] - other[..., 2:]).clamp(min=0)
    gap, offset = ((each.square().sum(-1, keepdim=True) + 1e-8).sqrt() for each in (gaps, offsets))
    distance = gap + offset / 2
    doubt = 1 - (2 * chances[..., None, None]).clamp(max=1)
    nearest = (distance + doubt).amin(1, keepdim=True)
    fullest = (related[..., 2:3] - doubt).amax(1, keepdim=True)
    in_sides = (2 * offsets / (box[..., 2:] - box[..., :2]).clamp(min=1e-2)).abs().tanh()
    apart = [(8 * gaps).tanh(), in_sides, 3 * distance]
    against_rivals = [(8 * (distance - nearest)).tanh(), 2 * (related[..., 2:3] - fullest)]
    lower = (6 * (other[..., 3:] - box[..., 3:])).tanh()
    return torch.cat([2 * related[..., :3], related[..., 3:], *apart, *against_rivals, lower, 3 * offsets], -1)
