"""Linear class heads on a frozen detector. A word without a head keeps the detector's predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmground.errors import GroundingError
from open_vocab.descriptors import describe_cells
from open_vocab.phrase_finder import PhraseFinder

OUTPUTS = 6  # of a head: what is added to the logit, four steps, and what is added to the logit if it is positive
_SAME_WORDS = 0.98  # the cosine from which a phrase is a known class; rounding to 8 bits stays above it


class KnownClasses(nn.Module):
    """Recognises the prompts that have a class head by their vectors, as classes and as a sentence's phrases."""

    vectors: Tensor  # (2, K, D)

    def __init__(self, prompts: Sequence[str], finder: PhraseFinder) -> None:
        super().__init__()
        self.prompts = list(prompts)
        vectors = finder.vectors_of(prompts, are_classes=True)
        self.register_buffer("vectors", torch.stack([vectors, finder.vectors_of(prompts)]), persistent=False)
        first, second = divmod(int((vectors @ vectors.T).triu(1).argmax()), len(prompts))
        if first != second and torch.allclose(vectors[first], vectors[second], atol=1e-4):
            raise GroundingError(
                f"the classes {prompts[first]!r} and {prompts[second]!r} read alike; give one a prompt"
            )

    def index_of(self, vectors: Tensor) -> Tensor:
        """(M,): the class that each of the (M, D) vectors names, or -1."""
        return nearest_words(vectors, self.vectors)


def nearest_words(vectors: Tensor, known: Tensor) -> Tensor:
    """(M,): which of the (forms, K, D) `known` words each of the (M, D) vectors is, or -1."""
    likeness, index = (vectors[:, :-1].float() @ known[..., :-1].transpose(1, 2)).amax(0).max(1)
    return index.masked_fill(likeness <= _SAME_WORDS, -1)


class ClassHeads(nn.Module):
    """A linear head for each class, from `head_inputs` to what is added to a cell's logit and how its box moves.

    No class shares a weight with another, and a head of zeros changes nothing. They are fitted, and never trained.
    """

    def __init__(self, num_classes: int, in_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(in_channels, num_classes, OUTPUTS), requires_grad=False)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """(N, H, W, K, 5)."""
        with torch.autocast(self.weight.device.type, enabled=False):
            return apply_heads(head_inputs(maps), self.weight)


def head_inputs(maps: Sequence[Tensor]) -> Tensor:
    """(N, H, W, D): each cell's descriptor, its key, and a one. The key lets a head weigh its class's name."""
    keys = maps[1].float().permute(0, 2, 3, 1)
    return torch.cat([describe_cells(maps), keys, torch.ones_like(keys[..., :1])], -1)


def apply_heads(inputs: Tensor, weight: Tensor) -> Tensor:
    """(..., K, 5): what is added to each class's logit, and the steps of its box."""
    outputs = (inputs @ weight.flatten(1)).reshape(*inputs.shape[:-1], -1, OUTPUTS)
    return torch.cat([outputs[..., :1] + outputs[..., 5:].relu(), outputs[..., 1:5]], -1)


def moved_boxes(boxes: Tensor, steps: Tensor) -> Tensor:
    """(..., 4) boxes of cx, cy, w, h after R-CNN's steps: shifts in units of the sides, and logarithms of growth."""
    size = boxes[..., 2:]
    return torch.cat([boxes[..., :2] + steps[..., :2] * size, size * steps[..., 2:].clamp(-2, 2).exp()], -1)


def steps_between(boxes: Tensor, targets: Tensor) -> Tensor:
    """The reverse of `moved_boxes`."""
    size = boxes[..., 2:].clamp(min=1e-4)
    return torch.cat([(targets[..., :2] - boxes[..., :2]) / size, (targets[..., 2:] / size).log()], -1)
