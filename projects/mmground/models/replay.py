"""Running a stage with an encoder's output from the feature cache in place of the encoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from mmground.models.features import ImageFeatures, Tokens, distinct


@dataclass
class StoredFeatures:
    """The frozen encoders' output for one sample, kept in its `stored_features` field."""

    image_key: str | None = None  # equal keys mean equal maps
    maps: tuple[Tensor, ...] = ()  # (C, H, W) for each level
    texts: dict[str, Tensor] = field(default_factory=dict)  # (tokens, C) for each query
    device: torch.device | str = "cpu"  # where the batch goes
    phrases: dict[str, Tensor] = field(default_factory=dict)  # a phrase encoder's vector for each true phrase

    def to(self, device: torch.device | str, **_: object) -> "StoredFeatures":
        """Note the device; the tensors move once they are batched."""
        return replace(self, device=device)


class _StandIn:
    def __init__(self, part: nn.Module, call: Callable[..., Any]) -> None:
        self._part, self._call = part, call

    def __call__(self, *inputs: Any) -> Any:
        return self._call(self._part, *inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)


@contextmanager
def intercepted(model: nn.Module, name: str, call: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling the model's part `name` runs `call(part, *inputs)`."""
    part = getattr(model, name)
    model._modules[name] = _StandIn(part, call)  # type: ignore[assignment]
    try:
        yield
    finally:
        model._modules[name] = part


def stored_images(samples: Sequence[DetDataSample]) -> ImageFeatures | None:
    """The backbone's maps of the batch's distinct images, or None when the samples have none."""
    stored = [sample.get("stored_features") for sample in samples]
    if not all(item is not None and item.maps for item in stored):
        return None
    device = stored[0].device
    rows, index = distinct([item.image_key for item in stored], device)
    return padded_images([stored[row].maps for row in rows], index, device)


def padded_images(images: Sequence[Sequence[Tensor]], index: Tensor | None, device: Any) -> ImageFeatures:
    """The (C, H, W) maps of several images as one batch."""
    levels = [_pad_maps(maps) for maps in zip(*images, strict=True)]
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
    """(B, T, C) features of `texts`. Those that the samples do not hold go to `encode`."""
    known = stored_rows(samples, texts)
    if all(row is None for row in known):
        return encode(tokens)
    rest = Tokens(*(part[[row is None for row in known]] for part in vars(tokens).values()))
    device = next(sample.stored_features.device for sample in samples if "stored_features" in sample)
    return replayed_texts(known, lambda *_: encode(rest), tokens.ids.to(device), tokens.is_token.to(device))


def stored_rows(samples: Sequence[DetDataSample], texts: Iterable[str]) -> list[Tensor | None]:
    """Each text's stored features, where a sample holds them."""
    stored = {text: row for s in samples if "stored_features" in s for text, row in s.stored_features.texts.items()}
    return list(map(stored.get, texts))


def replayed_texts(
    known: Sequence[Tensor | None], encoder: Callable[..., Tensor], ids: Tensor, is_token: Tensor
) -> Tensor:
    """A text encoder's output, given that of some rows. It runs for the others, such as edited captions."""
    is_known = torch.tensor([row is not None for row in known], device=ids.device)
    rows = torch.cat([row for row in known if row is not None]).to(ids.device, torch.float32)
    batch = rows.new_zeros((*ids.shape, rows.shape[-1]))
    batch[is_token & is_known[:, None]] = rows
    if any(row is None for row in known):
        batch[~is_known] = encoder(ids[~is_known], is_token[~is_known]).float()
    return batch


class _Encoded(Exception):
    """Leaves a stage with its encoder's output."""


def encoder_output(model: nn.Module, part: str, stage: Callable[[Any], Any], given: Any) -> Any:
    """What a stage gets from the encoder `part`. The rest of the stage does not run."""

    def stop(encoder: Callable[..., Any], *inputs: Any) -> None:
        raise _Encoded(encoder(*inputs))

    try:
        with intercepted(model, part, stop):
            stage(given)
    except _Encoded as encoded:
        return encoded.args[0]
