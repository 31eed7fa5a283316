"""Batching the stored features that a data pipeline attached to its samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.models.features import ImageFeatures, Tokens


@dataclass
class StoredFeatures:
    """The frozen encoders' output for one sample, kept in its `stored_features` field."""

    image_key: str | None = None  # equal keys mean equal maps
    maps: tuple[Tensor, ...] = ()  # (C, H, W) for each level
    texts: dict[str, Tensor] = field(default_factory=dict)  # (tokens, C) for each query
    device: torch.device | str = "cpu"  # where the batch goes

    def to(self, device: torch.device | str, **_: object) -> "StoredFeatures":
        """Note the device; the tensors move once they are batched."""
        return StoredFeatures(self.image_key, self.maps, self.texts, device)


def stored_images(samples: Sequence[DetDataSample]) -> ImageFeatures | None:
    """The backbone's maps of the batch's distinct images, or None when the samples have none."""
    stored = [sample.get("stored_features") for sample in samples]
    if not all(item is not None and item.maps for item in stored):
        return None
    device = stored[0].device
    distinct = {item.image_key: item.maps for item in stored}
    row_of = {key: row for row, key in enumerate(distinct)}
    index = None
    if len(distinct) < len(stored):
        index = torch.tensor([row_of[item.image_key] for item in stored], device=device)
    levels = [_pad_maps(maps) for maps in zip(*distinct.values(), strict=True)]
    is_padding = tuple(mask.to(device) for _, mask in levels) if any(mask.any() for _, mask in levels) else None
    return ImageFeatures(tuple(batch.to(device) for batch, _ in levels), is_padding, index)


def _pad_maps(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    height, width = (max(level.shape[axis] for level in maps) for axis in (1, 2))
    batch = torch.zeros(len(maps), height, width, maps[0].shape[0]).permute(0, 3, 1, 2)  # channels last
    is_padding = torch.ones(len(maps), height, width, dtype=torch.bool)
    for row, level in enumerate(maps):
        batch[row, :, : level.shape[1], : level.shape[2]] = level
        is_padding[row, : level.shape[1], : level.shape[2]] = False
    return batch, is_padding


def stored_texts(
    samples: Sequence[DetDataSample], texts: Sequence[str], tokens: Tokens, encode: Callable[[Tokens], Tensor]
) -> Tensor:
    """(B, T, C) features of `texts`. Those that the samples do not hold, such as edited captions, go to `encode`."""
    stored = [item for sample in samples if (item := sample.get("stored_features")) is not None]
    known = {text: features for item in stored for text, features in item.texts.items()}
    if not any(text in known for text in texts):
        return encode(tokens)
    is_known = torch.tensor([text in known for text in texts])
    rows = torch.cat([known[text] for text in texts if text in known]).float()
    batch = rows.new_zeros((*tokens.ids.shape, rows.shape[-1]))
    batch[tokens.is_token & is_known[:, None]] = rows
    batch = batch.to(stored[0].device)
    if not is_known.all():
        batch[~is_known] = encode(Tokens(*(part[~is_known] for part in vars(tokens).values()))).float()
    return batch
