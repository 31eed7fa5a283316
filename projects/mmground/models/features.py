"""What the encoders hand to a grounding head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


@dataclass
class Tokens:
    """A batch of B tokenised texts, padded to T tokens, on the host."""

    ids: Tensor  # (B, T)
    is_token: Tensor  # (B, T) False on padding
    is_word: Tensor  # (B, T) False on padding, special tokens and white space
    offsets: Tensor  # (B, T, 2) half-open character range of each token; (0, 0) where `is_word` is False


@dataclass
class TextFeatures:
    """Encoded texts. The masks are those of `Tokens`, on the device of `features`."""

    features: Tensor  # (B, T, C)
    is_token: Tensor  # (B, T)
    is_word: Tensor  # (B, T)
    offsets: Tensor  # (B, T, 2), on the host

    def __getitem__(self, rows: slice | Tensor) -> "TextFeatures":
        host_rows = rows if isinstance(rows, slice) else rows.cpu()
        return TextFeatures(self.features[rows], self.is_token[rows], self.is_word[rows], self.offsets[host_rows])


@dataclass
class ImageFeatures:
    """Feature maps of N distinct images, shared by B texts."""

    maps: tuple[Tensor, ...]  # (N, C, H, W) for each level, finest first
    is_padding: tuple[Tensor, ...] | None = None  # (N, H, W) for each level; None when nothing is padded
    index: Tensor | None = None  # (B,) the image of each text; None when text i belongs to image i

    def per_text(self, values: Tensor) -> Tensor:
        """Spread a tensor with a row for each image to a row for each text."""
        return values if self.index is None else values.index_select(0, self.index)

    def repeat(self, counts: Sequence[int]) -> "ImageFeatures":
        """The same images, with row i of the batch asked `counts[i]` times."""
        if all(count == 1 for count in counts):
            return self
        rows = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(self.maps[0].device)
        return replace(self, index=rows if self.index is None else self.index[rows])


def phrase_token_masks(phrases: Sequence[Sequence[Sequence[int]]], offsets: np.ndarray) -> np.ndarray:
    """(P, T): True where a span of phrase p overlaps token t. `offsets` is one text's (T, 2)."""
    masks = np.zeros((len(phrases), len(offsets)), dtype=bool)
    for row, spans in zip(masks, phrases, strict=True):
        for start, end in spans:
            row |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return masks
