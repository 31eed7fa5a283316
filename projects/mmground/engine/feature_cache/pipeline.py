"""Rewriting a data pipeline so that it reads stored features in place of pixels."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs, RandomFlip, Resize

from mmground.datasets.transforms import LoadGroundingImage
from mmground.engine.feature_cache.store import FeatureStore, digest
from mmground.errors import GroundingError
from mmground.models.stored import StoredFeatures
from mmground.spans import plain_text

Transform = Callable[[dict[str, Any]], Any]

# A transform of the user's own joins these by setting `changes_pixels = False` or `is_deterministic = True`.
_LEAVE_PIXELS = {"LoadAnnotations", "FilterAnnotations"}
_DETERMINISTIC = {"Resize", "FixScaleResize", "Letterbox"}


def pixel_steps(transforms: Sequence[Transform]) -> list[Transform]:
    """The steps between loading and packing that change the image. Those that the cache cannot follow are refused."""
    if len(transforms) < 2 or not (
        isinstance(transforms[0], LoadGroundingImage) and isinstance(transforms[-1], PackDetInputs)
    ):
        raise GroundingError("feature_cache needs a pipeline from LoadGroundingImage to PackGroundingInputs")
    steps: list[Transform] = []
    for step in transforms[1:-1]:
        name = type(step).__name__
        if name in _LEAVE_PIXELS or not getattr(step, "changes_pixels", True):
            continue
        is_mirror = isinstance(step, RandomFlip) and step.direction == "horizontal" and not flips(steps)
        if not (is_mirror or name in _DETERMINISTIC or getattr(step, "is_deterministic", False)):
            raise GroundingError(
                f"feature_cache: {name} may change the image from one epoch to the next, so stored features would "
                "be wrong. Remove it, or set feature_cache=None. Fixed resizing and one horizontal flip are allowed"
            )
        steps.append(step)
    return steps


def flips(steps: Sequence[Transform]) -> bool:
    """Whether the steps may mirror the image."""
    return any(isinstance(step, RandomFlip) for step in steps)


def fixed_steps(steps: Sequence[Transform], flip: bool) -> list[Transform]:
    """The steps with the flip always taken, or left out."""
    fixed = []
    for step in steps:
        if isinstance(step, RandomFlip):
            if not flip:
                continue
            step = copy.copy(step)
            step.prob = 1.0
        fixed.append(step)
    return fixed


@dataclass
class StoredImage:
    """Where one photograph's features are."""

    shape: tuple[int, int]  # height, width
    keys: dict[bool, str]  # for the image as it is, and mirrored


@dataclass
class StoredPipeline:
    """A pipeline that attaches `stored_features` to what the original one gives.

    With stored images the original steps run on a blank canvas, so boxes and texts come out as they would on the
    photograph, which is never decoded. With `keeps_pixels` they run on the photograph.
    """

    transforms: list[Transform]
    keeps_pixels: bool = False
    image_store: FeatureStore | None = None
    images: dict[str, StoredImage] = field(default_factory=dict)  # by path
    text_store: FeatureStore | None = None
    texts: dict[Any, list[str]] = field(default_factory=dict)  # by sample id
    phrase_store: FeatureStore | None = None
    phrases: dict[Any, list[str]] = field(default_factory=dict)  # by sample id
    _vectors: dict[str, torch.Tensor] = field(default_factory=dict)  # a kilobyte each, and often read
    _last: tuple[str, tuple[torch.Tensor, ...]] = ("", ())  # an image's captions come one after another

    def use_images(self, store: FeatureStore, images: dict[str, StoredImage]) -> None:
        self.image_store, self.images = store, images
        self.transforms = self.transforms if self.keeps_pixels else list(map(_without_filtering, self.transforms))

    def __call__(self, results: dict[str, Any]) -> dict[str, Any] | None:
        stored = StoredFeatures()
        if self.text_store is not None:
            stored.texts = {text: _read_text(self.text_store, text) for text in self.texts[results["img_id"]]}
        if self.phrase_store is not None:
            for text in self.phrases[results["img_id"]]:
                if text not in self._vectors:
                    self._vectors[text] = _read_text(self.phrase_store, text)
                stored.phrases[text] = self._vectors[text]
        image = self.images.get(results["img_path"])
        if image is not None and not self.keeps_pixels:
            results["img"] = np.zeros((*image.shape, 3), dtype=np.uint8)
        for step in self.transforms[:-1]:
            results = step(results)
            if results is None:
                return None
        if image is not None and self.image_store is not None:
            key = image.keys[bool(results.get("flip"))]
            if key != self._last[0]:
                self._last = key, tuple(level.permute(2, 0, 1) for level in self.image_store.read(key))
            stored.image_key, stored.maps = self._last
            if not self.keeps_pixels:
                results["img"] = results["img"][:1, :1].copy()  # torch refuses a mirrored view
        packed = self.transforms[-1](results)
        packed["data_samples"].stored_features = stored
        return packed


def text_key(text: str) -> str:
    """The key of a text's features."""
    return digest(plain_text(text).encode())


def _read_text(store: FeatureStore, text: str) -> torch.Tensor:
    """In float32, since autocast to bfloat16 refuses to join float16 tensors."""
    return store.read(text_key(text))[0].float()


def _without_filtering(step: Any) -> Transform:
    if isinstance(step, Resize):  # on a blank canvas only the size matters
        step = copy.copy(step)
        step.backend, step.interpolation = "cv2", "nearest"
    return step
