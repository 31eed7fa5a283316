"""The frozen encoders' outputs as the feature cache attaches them to samples, and batches of those."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.models.features import ImageFeatures, distinct, upload


@dataclass
class StoredFeatures:
    """The frozen encoders' output for one sample, kept in its `stored_features` field."""

    image_key: str | None = None  # equal keys mean equal maps
    maps: tuple[Tensor, ...] = ()  # (C, H, W) for each level
    texts: dict[str, Tensor] = field(default_factory=dict)  # (tokens, C) for each prompt
    device: torch.device | str = "cpu"  # where the batch goes
    phrases: dict[str, Tensor] = field(default_factory=dict)  # a phrase encoder's vector for each true phrase

    def to(self, device: torch.device | str, **_: object) -> "StoredFeatures":
        """Note the device; the tensors move once they are batched."""
        return replace(self, device=device)


def stored_images(samples: Sequence[DetDataSample]) -> ImageFeatures | None:
    """The backbone's maps of the batch's distinct images, or None when the samples have none."""
    stored = [sample.get("stored_features") for sample in samples]
    if not all(item is not None and item.maps for item in stored):
        return None
    device = torch.device(stored[0].device)
    rows, index = distinct([item.image_key for item in stored], device)
    return padded_images([stored[row].maps for row in rows], index, device)


def stored_rows(samples: Sequence[DetDataSample], texts: Iterable[str]) -> list[Tensor | None]:
    """Each text's stored features, where a sample holds them."""
    stored = {text: row for s in samples if "stored_features" in s for text, row in s.stored_features.texts.items()}
    return list(map(stored.get, texts))


def padded_images(images: Sequence[Sequence[Tensor]], index: Tensor | None, device: torch.device) -> ImageFeatures:
    """The (C, H, W) maps of several images as one batch."""
    levels = [_pad_maps(maps) for maps in zip(*images, strict=True)]
    is_padding = tuple(upload(mask, device) for _, mask in levels) if any(mask.any() for _, mask in levels) else None
    return ImageFeatures(tuple(upload(batch, device) for batch, _ in levels), is_padding, index)


def _pad_maps(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    height, width = (max(level.shape[axis] for level in maps) for axis in (1, 2))
    batch = maps[0].new_zeros((len(maps), height, width, maps[0].shape[0]), dtype=torch.float32)
    batch = batch.permute(0, 3, 1, 2)  # channels last
    is_padding = torch.ones(len(maps), height, width, dtype=torch.bool)
    for row, level in enumerate(maps):
        batch[row, :, : level.shape[1], : level.shape[2]] = level
        is_padding[row, : level.shape[1], : level.shape[2]] = False
    return batch, is_padding
