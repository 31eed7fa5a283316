"""What the encoders hand to a grounding head."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

TextOutput: TypeAlias = Tensor | tuple[Tensor, ...]  # (B, T, C) features, then any further (B, T, ...) tensors


def as_tuple(output: TextOutput) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else tuple(output)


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
    is_class: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.bool))  # (B,) a class's prompt

    def __post_init__(self) -> None:
        self.is_class = self.is_class.to(self.ids.device).expand_as(self.ids[:, 0])

    def __getitem__(self, rows: Tensor | list[int]) -> "Tokens":
        """Some of the texts, padded as before."""
        return Tokens(*(part[rows] for part in vars(self).values()))

    def trimmed(self) -> "Tokens":
        """Without the padding that every text has."""
        longest = int(self.is_token.sum(1).max())
        ids, is_token, is_word, offsets, is_class = vars(self).values()
        return Tokens(ids[:, :longest], is_token[:, :longest], is_word[:, :longest], offsets[:, :longest], is_class)

    @classmethod
    def traced(cls, ids: Tensor, is_token: Tensor, is_word: Tensor, is_class: Tensor) -> "Tokens":
        """Tokens inside an exported graph. They have no characters, which only `decode` reads."""
        return cls(ids, is_token, is_word, torch.zeros((*ids.shape, 2), dtype=torch.long), is_class)

    def encoded(self, output: TextOutput) -> "TextFeatures":
        """These tokens with the text stage's output."""
        features, *extras = as_tuple(output)
        parts = (self.is_token, self.is_word, self.ids, self.is_class)
        is_token, is_word, ids, is_class = (upload(part, features.device) for part in parts)
        return TextFeatures(features, is_token, is_word, self.offsets, ids, is_class, tuple(extras))


@dataclass
class TextFeatures:
    """Encoded texts. The masks are those of `Tokens`, on the device of `features`."""

    features: Tensor  # (B, T, C)
    is_token: Tensor  # (B, T)
    is_word: Tensor  # (B, T)
    offsets: Tensor  # (B, T, 2), on the host
    ids: Tensor | None = None  # (B, T)
    is_class: Tensor | None = None  # (B,)
    extras: tuple[Tensor, ...] = ()  # what the text stage gave after `features`

    def __getitem__(self, rows: slice | Tensor) -> "TextFeatures":
        offsets = self.offsets[rows if isinstance(rows, slice) else rows.cpu()]
        rows = rows if isinstance(rows, slice) else upload(rows, self.features.device)
        ids, is_class = (None if part is None else part[rows] for part in (self.ids, self.is_class))
        extras = tuple(part[rows] for part in self.extras)
        return TextFeatures(
            self.features[rows], self.is_token[rows], self.is_word[rows], offsets, ids, is_class, extras
        )

    def masks_on_host(self) -> "TextFeatures":
        """As `decode` takes them."""
        ids = None if self.ids is None else self.ids.cpu()
        return replace(self, is_token=self.is_token.cpu(), is_word=self.is_word.cpu(), ids=ids)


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
    pixels: Tensor | None = None  # (N, 3, H, W) the normalised images, for a detector that `reads_pixels`

    def per_text(self, values: Tensor) -> Tensor:
        return per_text(values, self.index)

    def of_texts(self, rows: Tensor) -> "ImageFeatures":
        """The same images, for some of the texts."""
        return replace(self, index=rows if self.index is None else self.index[rows])

    def repeat(self, counts: Sequence[int]) -> "ImageFeatures":
        """The same images, with row i of the batch repeated `counts[i]` times."""
        if all(count == 1 for count in counts):
            return self
        return self.of_texts(upload(np.repeat(np.arange(len(counts)), counts), self.maps[0].device))


class Stages(Protocol):
    """The three tensor computations of a detector.

    A detector is its own `Stages`. An inferencer or a test loop may use others that are cached, fused or compiled.
    """

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """Maps of a normalised (N, 3, H, W) batch: everything that does not depend on the text."""

    def encode_tokens(self, tokens: Tokens) -> TextOutput:
        """Features of tokenised texts: everything that does not depend on the image."""

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The raw outputs, each with a row for each text."""


def joined(parts: Sequence[Tensor]) -> Tensor:
    """An output of `ground` for a batch that ran in parts. Those with fewer boxes than others get zeros."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    return pad_sequence([row for part in parts for row in part], batch_first=True)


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
