"""What the encoders hand to a grounding head."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device. The host does not wait for a CUDA device to finish its earlier work first."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass
class Tokens:
    """A batch of B tokenised texts, padded to T tokens, on the host."""

    ids: Tensor  # (B, T)
    is_token: Tensor  # (B, T) False on padding
    is_word: Tensor  # (B, T) False on padding, special tokens and white space
    offsets: Tensor  # (B, T, 2) half-open character range of each token; (0, 0) where `is_word` is False

    @classmethod
    def traced(cls, ids: Tensor, is_token: Tensor, is_word: Tensor) -> "Tokens":
        """Tokens inside an exported graph. They have no characters, which only `decode` reads."""
        return cls(ids, is_token, is_word, torch.zeros((*ids.shape, 2), dtype=torch.long))

    def encoded(self, features: Tensor) -> "TextFeatures":
        """These tokens with their features."""
        is_token, is_word, ids = (upload(part, features.device) for part in (self.is_token, self.is_word, self.ids))
        return TextFeatures(features, is_token, is_word, self.offsets, ids)


@dataclass
class TextFeatures:
    """Encoded texts. The masks are those of `Tokens`, on the device of `features`."""

    features: Tensor  # (B, T, C)
    is_token: Tensor  # (B, T)
    is_word: Tensor  # (B, T)
    offsets: Tensor  # (B, T, 2), on the host
    ids: Tensor | None = None  # (B, T)

    def __getitem__(self, rows: slice | Tensor) -> "TextFeatures":
        host_rows = rows if isinstance(rows, slice) else rows.cpu()
        rows = rows if isinstance(rows, slice) else upload(rows, self.features.device)
        ids = None if self.ids is None else self.ids[rows]
        return TextFeatures(self.features[rows], self.is_token[rows], self.is_word[rows], self.offsets[host_rows], ids)


def per_text(values: Tensor, image_index: Tensor | None) -> Tensor:
    """Spread a tensor with a row for each image to a row for each text."""
    return values if image_index is None else values.index_select(0, image_index)


def distinct(keys: Sequence[Hashable], device: torch.device | str = "cpu") -> tuple[list[int], Tensor | None]:
    """The row where each key first stands, and each row's place among those; None when all keys differ."""
    first: dict[Hashable, tuple[int, int]] = {}
    index = [first.setdefault(key, (row, len(first)))[1] for row, key in enumerate(keys)]
    return [row for row, _ in first.values()], None if len(first) == len(keys) else torch.tensor(index, device=device)


@dataclass
class ImageFeatures:
    """Feature maps of N distinct images, shared by B texts."""

    maps: tuple[Tensor, ...]  # (N, C, H, W) for each level, finest first
    is_padding: tuple[Tensor, ...] | None = None  # (N, H, W) for each level; None when nothing is padded
    index: Tensor | None = None  # (B,) the image of each text; None when text i belongs to image i

    def per_text(self, values: Tensor) -> Tensor:
        return per_text(values, self.index)

    def repeat(self, counts: Sequence[int]) -> "ImageFeatures":
        """The same images, with row i of the batch asked `counts[i]` times."""
        if all(count == 1 for count in counts):
            return self
        rows = upload(np.repeat(np.arange(len(counts)), counts), self.maps[0].device)
        return replace(self, index=rows if self.index is None else self.index[rows])


def phrase_token_masks(phrases: Sequence[Sequence[Sequence[int]]], offsets: np.ndarray) -> np.ndarray:
    """(P, T): True where a span of phrase p overlaps token t. `offsets` is one text's (T, 2)."""
    masks = np.zeros((len(phrases), len(offsets)), dtype=bool)
    for row, spans in zip(masks, phrases, strict=True):
        for start, end in spans:
            row |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return masks


def flatten_maps(maps: tuple[Tensor, ...]) -> Tensor:
    """(N, C, H, W) maps as (N, S, C) tokens, level after level."""
    tokens = [level.flatten(2).transpose(1, 2) for level in maps]
    return tokens[0] if len(tokens) == 1 else torch.cat(tokens, 1)


def unflatten_maps(tokens: Tensor, like: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The reverse of `flatten_maps`."""
    maps, start = [], 0
    for level in like:
        height, width = level.shape[-2:]
        part = tokens if len(like) == 1 else tokens[:, start : start + height * width]
        maps.append(part.reshape(tokens.shape[0], height, width, tokens.shape[2]).permute(0, 3, 1, 2))
        start = start + height * width
    return tuple(maps)


def padding_masks(images: ImageFeatures) -> tuple[Tensor, ...]:
    """Each level's padding; (1, H, W) and all False when nothing is padded."""
    return images.is_padding or tuple(torch.zeros_like(level[:1, 0], dtype=torch.bool) for level in images.maps)
