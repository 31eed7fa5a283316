"""`model.predict` with caches, so that an inferencer or a test loop encodes each image and each text once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmground.formats.records import rows_by_key
from mmground.models import GroundingDetector, ImageFeatures, Stages, Tokens
from mmground.models.features import as_tuple, distinct

CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 2048  # an entry's key and Python objects
_CPU_PIXELS_AT_ONCE = 600_000  # on a CPU a larger batch of images is no faster, and its activations take gigabytes


def tensor_cache(capacity: int, tensors: Callable[[Any], Sequence[Tensor]] = tuple) -> LRUCache[Any, Any]:
    """Keeps the values used last, up to `capacity` bytes of their `tensors`. The newest stays, whatever its size."""
    capacity = max(capacity, 1)
    return LRUCache(capacity, lambda value: min(sum(part.nbytes for part in tensors(value)) + _ENTRY_BYTES, capacity))


def takes_stages(model: Any) -> bool:
    """Whether the model's `predict` is `GroundingDetector`'s, which takes `stages` and encoded images."""
    return getattr(type(model), "predict", None) is GroundingDetector.predict


@dataclass
class PreparedImage:
    """An image as the network takes it."""

    pixels: Tensor  # (1, 3, H, W), normalised and unpadded, on the model's device
    metainfo: dict[str, Any]  # `ori_shape`, `img_shape`, `scale_factor` and `pad_offset`, which lead back


@dataclass
class EncodedImage:
    maps: tuple[Tensor, ...]  # (1, C, H, W) for each level; the pixels, for a model that takes no stages
    metainfo: dict[str, Any]
    pixels: Tensor | None = None  # for a model that `reads_pixels`

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.maps if self.pixels is None else (*self.maps, self.pixels)


class CachedTexts:
    """`Stages` that encode a text only when it is not in `cache`."""

    def __init__(self, stages: Stages, capacity: int) -> None:
        self.stages, self.extract_feat, self.ground = stages, stages.extract_feat, stages.ground
        self.cache = tensor_cache(capacity)

    def extract_each(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """`extract_feat` for batches of different sizes, which the stages of `--fast` run side by side."""
        together = getattr(self.stages, "extract_each", None)
        return together(batches) if together else list(map(self.extract_feat, batches))

    def encode_tokens(self, tokens: Tokens) -> tuple[Tensor, ...]:
        lengths = tokens.is_token.sum(1).tolist()
        texts = zip(tokens.ids.numpy(), lengths, tokens.is_class.tolist(), strict=True)
        keys = [(ids[:length].tobytes(), is_class) for ids, length, is_class in texts]
        known = {key: self.cache[key] for key in keys if key in self.cache}
        if rows := [row for row in distinct(keys)[0] if keys[row] not in known]:
            encoded = as_tuple(self.stages.encode_tokens(tokens[rows].trimmed()))
            for place, row in enumerate(rows):  # a view would keep the whole batch
                known[keys[row]] = self.cache[keys[row]] = [part[place, : lengths[row]].clone() for part in encoded]
        return tuple(pad_sequence(list(parts), batch_first=True) for parts in zip(*map(known.get, keys), strict=True))


class Predictor:
    """Calls `model.predict`, and caches the features of recent images and texts, up to `cache_bytes` of each.

    Two images are equal when their keys are. Without `stages`, the model is any mmdet detector that reads `text`,
    and only the preprocessing is cached.
    """

    def __init__(self, model: Any, stages: Stages | None, cache_bytes: int = CACHE_BYTES) -> None:
        self.model, self.reads_pixels = model, stages is not None and model.reads_pixels
        self.stages = None if stages is None else CachedTexts(stages, cache_bytes)
        self.images = tensor_cache(cache_bytes, lambda image: image.tensors)

    def clear(self) -> None:
        self.images.clear()
        if self.stages is not None:
            self.stages.cache.clear()

    @torch.no_grad()
    def encode(self, keys: list[str], prepare: Callable[[list[str]], list[PreparedImage]]) -> list[EncodedImage]:
        """The features of each key's image. `prepare` gets the keys that are not in the cache."""
        encoded = {key: self.images[key] for key in keys if key in self.images}
        new = [key for key in dict.fromkeys(keys) if key not in encoded]
        images, chunks = prepare(new), list[list[int]]()
        for size, rows in rows_by_key(image.pixels.shape[-2:] for image in images).items():
            step = max(1, _CPU_PIXELS_AT_ONCE // size.numel()) if images[0].pixels.is_cpu else len(rows)
            chunks += [rows[start : start + step] for start in range(0, len(rows), step)]
        batches = [torch.cat([images[row].pixels for row in chunk]) for chunk in chunks]
        outputs = [(pixels,) for pixels in batches] if self.stages is None else self.stages.extract_each(batches)
        for chunk, levels in zip(chunks, outputs, strict=True):
            for place, row in enumerate(chunk):
                maps = tuple(level[place : place + 1].clone() for level in levels)  # a view would keep the whole batch
                pixels = images[row].pixels.clone() if self.reads_pixels else None
                encoded[new[row]] = EncodedImage(maps, images[row].metainfo, pixels)
        for key in dict.fromkeys(keys):  # the batch's last image, which the next batch may need, is the newest
            self.images[key] = encoded[key]
        return [encoded[key] for key in keys]

    @torch.no_grad()
    def predict(self, images: Sequence[EncodedImage], samples: Sequence[DetDataSample]) -> list[DetDataSample]:
        """The samples with `pred_instances`, given each one's image. Images of one size run together."""
        predicted: dict[int, DetDataSample] = {}
        for rows in rows_by_key(tuple(sample.img_shape[:2]) for sample in samples).values():
            first, index = distinct([id(images[row]) for row in rows], images[0].maps[0].device)
            maps = list(map(torch.cat, zip(*(images[rows[row]].tensors for row in first), strict=True)))
            pixels = maps.pop() if self.reads_pixels else None
            features, group = ImageFeatures(tuple(maps), index=index, pixels=pixels), [samples[row] for row in rows]
            if self.stages is None:
                group = self.model.predict(features.per_text(maps[0]), group)
            else:
                group = self.model.predict(features, group, stages=self.stages)
            predicted.update(zip(rows, group, strict=True))
        return [predicted[row] for row in range(len(samples))]
