"""From requests to instances, with each image and each text encoded once. Two images are equal when their keys are."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.engine.inference_cache import CachedTexts, memo
from mmground.formats.fields import located
from mmground.formats.records import rows_by_key
from mmground.models import ImageFeatures, Stages
from mmground.models.features import distinct
from mmground.models.predicting import predict_encoded
from mmground.toolkit.inference.preprocessing import PreparedImage
from mmground.toolkit.inference.requests import Request
from mmground.utils.threads import side_by_side

CACHE_BYTES = 32 * 2**20
_CPU_PIXELS_AT_ONCE = 600_000  # on a CPU a larger batch of images is no faster, and its activations take gigabytes


@dataclass
class EncodedImage:
    maps: tuple[Tensor, ...]  # (1, C, H, W) for each level; the pixels, for a model without `Stages`
    metainfo: dict[str, Any]


def _named(request: Request) -> AbstractContextManager[None]:
    return located(f"sample {request.metainfo['img_id']!r}") if "img_id" in request.metainfo else nullcontext()


def image_key(request: Request) -> str:
    """The hash of a request's image, or an error that names the sample."""
    with _named(request):
        return request.photo.key


class Predictor:
    """A model that remembers the features of recent images and of recent texts, up to `cache_bytes` of each.

    Without `stages`, the model is any mmdet detector that reads `text`; only the preprocessing is then shared.
    """

    def __init__(self, model: Any, preprocessor: Any, stages: Stages | None, cache_bytes: int = CACHE_BYTES) -> None:
        self.model = model
        self.preprocessor = preprocessor
        self.stages = None if stages is None else CachedTexts(stages, cache_bytes)
        self.images = memo(cache_bytes, lambda image: image.maps)

    def clear(self) -> None:
        self.images.clear()
        if self.stages is not None:
            self.stages.cache.clear()

    @torch.no_grad()
    def __call__(self, requests: Sequence[Request]) -> list[DetDataSample]:
        """A sample with `pred_instances` for each request."""
        keys = [image_key(request) for request in requests]
        of_key = dict(zip(keys, requests, strict=True))
        encoded = self.encode(keys, lambda new: self._prepare([of_key[key] for key in new]))
        samples = [_sample(request, encoded[key]) for request, key in zip(requests, keys, strict=True)]
        return self.ground(samples, keys, encoded)

    def _prepare(self, requests: Sequence[Request]) -> list[PreparedImage]:
        def begin(request: Request) -> Any:
            with _named(request):
                return self.preprocessor.begun(request.photo.rgb, request.photo.name)

        pairs = zip(side_by_side(begin, requests), requests, strict=True)
        return [self.preprocessor.finished(begun, request.photo.name) for begun, request in pairs]

    def encode(self, keys: list[str], prepare: Callable[[list[str]], list[PreparedImage]]) -> dict[str, EncodedImage]:
        """The maps of each key's image. Only those that are not remembered are prepared."""
        encoded = {key: self.images[key] for key in keys if key in self.images}
        new = [key for key in dict.fromkeys(keys) if key not in encoded]
        images, chunks = prepare(new), list[list[int]]()
        for size, rows in rows_by_key(image.pixels.shape[-2:] for image in images).items():
            step = max(1, _CPU_PIXELS_AT_ONCE // size.numel()) if images[0].pixels.is_cpu else len(rows)
            chunks += [rows[start : start + step] for start in range(0, len(rows), step)]
        batches = [torch.cat([images[row].pixels for row in chunk]) for chunk in chunks]
        outputs = [(pixels,) for pixels in batches] if self.stages is None else self.stages.extract_each(batches)
        for chunk, maps in zip(chunks, outputs, strict=True):
            for place, row in enumerate(chunk):
                own = tuple(level[place : place + 1].clone() for level in maps)  # a view would keep the whole batch
                encoded[new[row]] = EncodedImage(own, images[row].metainfo)
        for key in dict.fromkeys(keys):  # the batch's last image, which the next batch may ask for, is the newest
            self.images[key] = encoded[key]
        return encoded

    def ground(self, samples: list[Any], keys: list[str], encoded: dict[str, EncodedImage]) -> list[DetDataSample]:
        """Answer samples, given the key of each one's image. Images of one size run together, so none is padded."""
        answers: dict[int, DetDataSample] = {}
        for rows in rows_by_key(tuple(sample.img_shape[:2]) for sample in samples).values():
            first, index = distinct([keys[row] for row in rows], encoded[keys[0]].maps[0].device)
            maps = tuple(map(torch.cat, zip(*(encoded[keys[rows[row]]].maps for row in first), strict=True)))
            images = ImageFeatures(maps, index=index)
            group = [samples[row] for row in rows]
            if self.stages is None:
                group = self.model.predict(images.per_text(maps[0]), group)
            else:
                group = predict_encoded(self.model, images, group, self.stages)
            answers.update(zip(rows, group, strict=True))
        return [answers[row] for row in range(len(samples))]


def _sample(request: Request, image: EncodedImage) -> DetDataSample:
    with _named(request):
        request.photo.check_shape(*image.metainfo["ori_shape"][:2])
    fields = {**image.metainfo, **request.metainfo, "text": request.text}
    if request.photo.path is not None:
        fields["img_path"] = request.photo.path
    if request.phrases:
        fields["tokens_positive"] = request.phrases
    sample = DetDataSample()
    for name, value in fields.items():  # `set_metainfo` would make a deep copy of every value
        sample.set_field(value, name, field_type="metainfo")
    return sample
