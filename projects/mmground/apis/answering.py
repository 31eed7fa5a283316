"""Answering a batch of queries, with each image and each text encoded once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.apis.caches import RememberedTexts, SizedCache
from mmground.apis.inputs import Query
from mmground.apis.preprocessing import ImagePreprocessor, PreparedImage
from mmground.errors import GroundingError
from mmground.models import ImageFeatures, Stages

# On a CPU a larger batch of images is no faster, and its activations take gigabytes.
_CPU_PIXELS_AT_ONCE = 600_000


@dataclass
class EncodedImage:
    maps: tuple[Tensor, ...]  # (1, C, H, W) for each level; the pixels, for a model without `Stages`
    metainfo: dict[str, Any]


@contextmanager
def _named(query: Query) -> Iterator[None]:
    try:
        yield
    except GroundingError as error:
        if "img_id" not in query.metainfo:
            raise
        raise GroundingError(f"sample {query.metainfo['img_id']!r}: {error}") from None


def image_key(query: Query) -> str:
    """The hash of a query's image, or an error that names the sample."""
    with _named(query):
        return query.photo.key


class Answerer:
    """A model with a cache of image features and one of text features, each of `cache_bytes`.

    Without `stages`, the model is any mmdet detector that reads `text`; only the preprocessing is then shared.
    """

    def __init__(self, model: Any, preprocessor: ImagePreprocessor, stages: Stages | None, cache_bytes: int) -> None:
        self.model = model
        self.preprocessor = preprocessor
        self.stages = None if stages is None else RememberedTexts(stages, cache_bytes)
        self.images: SizedCache[EncodedImage] = SizedCache(cache_bytes)

    def clear(self) -> None:
        self.images.clear()
        if self.stages is not None:
            self.stages.cache.clear()

    @torch.no_grad()
    def __call__(self, queries: Sequence[Query]) -> list[DetDataSample]:
        """A sample with `pred_instances` for each query. Images of one size run together, so none is padded."""
        keys = [image_key(query) for query in queries]
        encoded = self._encode(dict(zip(keys, queries, strict=True)))
        samples = [_sample(query, encoded[key]) for query, key in zip(queries, keys, strict=True)]
        rows_by_size = defaultdict(list)
        for row, sample in enumerate(samples):
            rows_by_size[sample.batch_input_shape].append(row)
        for rows in rows_by_size.values():
            images = _gather([keys[row] for row in rows], encoded)
            group = [samples[row] for row in rows]
            if self.stages is None:
                group = self.model.predict(images.per_text(images.maps[0]), group)
            else:
                group = self.model.predict_encoded(images, group, stages=self.stages)
            for row, sample in zip(rows, group, strict=True):
                samples[row] = sample
        return samples

    def _encode(self, queries: dict[str, Query]) -> dict[str, EncodedImage]:
        encoded = {key: image for key in queries if (image := self.images.get(key)) is not None}
        by_size: dict[torch.Size, list[tuple[str, PreparedImage]]] = defaultdict(list)
        for key, query in queries.items():
            if key not in encoded:
                with _named(query):
                    prepared = self.preprocessor(query.photo.rgb, query.photo.name)
                by_size[prepared.pixels.shape[-2:]].append((key, prepared))
        for size, group in by_size.items():
            on_cpu = group[0][1].pixels.device.type == "cpu"
            step = max(1, _CPU_PIXELS_AT_ONCE // size.numel()) if on_cpu else len(group)
            for start in range(0, len(group), step):
                chunk = group[start : start + step]
                pixels = torch.cat([prepared.pixels for _, prepared in chunk])
                maps = (pixels,) if self.stages is None else self.stages.extract_feat(pixels)
                for row, (key, prepared) in enumerate(chunk):
                    own = tuple(level[row : row + 1].clone() for level in maps)  # a view would keep the whole batch
                    encoded[key] = EncodedImage(own, prepared.metainfo)
        for key in queries:  # in the batch's order: its last image, which the next batch may ask for, is the newest
            self.images.put(key, encoded[key], sum(level.nbytes for level in encoded[key].maps))
        return encoded


def _sample(query: Query, image: EncodedImage) -> DetDataSample:
    with _named(query):
        query.photo.check_shape(*image.metainfo["ori_shape"][:2])
    fields = {**image.metainfo, **query.metainfo, "text": query.text}
    if query.photo.path is not None:
        fields["img_path"] = query.photo.path
    if query.phrases:
        fields["tokens_positive"] = query.phrases
    sample = DetDataSample()
    for name, value in fields.items():  # `set_metainfo` would make a deep copy of every value
        sample.set_field(value, name, field_type="metainfo")
    return sample


def _gather(keys: list[str], encoded: dict[str, EncodedImage]) -> ImageFeatures:
    row_of = {key: row for row, key in enumerate(dict.fromkeys(keys))}
    levels = zip(*(encoded[key].maps for key in row_of), strict=True)
    maps = tuple(level[0] if len(level) == 1 else torch.cat(level) for level in levels)
    if len(row_of) == len(keys):
        return ImageFeatures(maps)
    return ImageFeatures(maps, index=torch.tensor([row_of[key] for key in keys], device=maps[0].device))
