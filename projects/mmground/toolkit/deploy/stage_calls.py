"""Each of a detector's three stages as a function of named tensors, which can be traced, compiled or replaced."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmground.engine.conv_bn_fusion import FusedStages
from mmground.models import ImageFeatures, TextFeatures, Tokens
from mmground.models.features import as_tuple
from mmground.models.probes import probe_pixels, probe_tokens

Inputs = Mapping[str, Tensor]
Engine = Callable[[Inputs], tuple[Tensor, ...]]
_PIXELS = "map_pixels"  # the head's input, which has a row for each image, as the maps do


def text_inputs(texts: Tokens | TextFeatures) -> dict[str, Any]:
    return {"ids": texts.ids, "is_token": texts.is_token, "is_word": texts.is_word, "is_class": texts.is_class}


def ground_inputs(images: ImageFeatures, texts: TextFeatures) -> dict[str, Tensor]:
    features = texts.features
    index = torch.arange(len(features), device=features.device) if images.index is None else images.index
    maps = {f"map_{level}": values for level, values in enumerate(images.maps)}
    maps |= {} if images.pixels is None else {_PIXELS: images.pixels}
    extras = {f"extra_{number}": values for number, values in enumerate(texts.extras)}
    return {**maps, "index": index, "features": features, **extras, **text_inputs(texts)}


@dataclass
class ImageCall:
    stages: FusedStages
    name = "image"

    def __call__(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self.stages.extract_feat(inputs["pixels"])

    def example(self) -> Inputs:
        """Small inputs to trace. Real ones have other sizes, and so show whether the trace holds for all."""
        return {"pixels": probe_pixels(2, *self.stages.model.probe_size(96, 160))}

    def typical(self, inputs: Inputs) -> list[Inputs]:
        """What calibration sees beside the first samples, so that a blank first image does not spoil it."""
        size = self.stages.model.probe_size(*(min(side, 256) for side in inputs["pixels"].shape[2:]))
        return [{"pixels": probe_pixels(1, *size)}]


@dataclass
class TextCall:
    stages: FusedStages
    name = "text"

    def __call__(self, inputs: Inputs) -> tuple[Tensor, ...]:
        outputs, is_token = as_tuple(self.stages.encode_tokens(Tokens.traced(**inputs))), inputs["is_token"]
        # Nothing reads the padding, so no comparison should.
        return tuple(part * (is_token if part.dim() == 2 else is_token[..., None]) for part in outputs)

    def example(self) -> Inputs:
        """Short texts, since a trace keeps every activation."""
        return text_inputs(probe_tokens(self.stages.model, (4, 1, 2)))

    def typical(self, inputs: Inputs) -> list[Inputs]:
        return [text_inputs(probe_tokens(self.stages.model, (13, 4, 7)))]


class GroundCall(TextCall):
    name = "head"

    def __call__(self, inputs: Inputs) -> tuple[Tensor, ...]:
        maps, extras = (
            tuple(value for name, value in inputs.items() if name.startswith(kind) and name != _PIXELS)
            for kind in ("map_", "extra_")
        )
        tokens = Tokens.traced(inputs["ids"], inputs["is_token"], inputs["is_word"], inputs["is_class"])
        texts = tokens.encoded((inputs["features"], *extras))
        return self.stages.ground(ImageFeatures(maps, index=inputs["index"], pixels=inputs.get(_PIXELS)), texts)

    def typical(self, inputs: Inputs) -> list[Inputs]:
        return [self.example()]

    def example(self) -> Inputs:
        tokens = probe_tokens(self.stages.model, (13, 4, 7))
        given = ImageCall(self.stages).example()
        pixels = given["pixels"] if self.stages.model.traces_pixels else None
        images = ImageFeatures(ImageCall(self.stages)(given), index=torch.tensor([0, 1, 1]), pixels=pixels)
        return ground_inputs(images, tokens.encoded(self.stages.encode_tokens(tokens)))


StageCall = ImageCall | TextCall | GroundCall


def split_rows(inputs: Inputs, count: int) -> Iterator[Inputs]:
    """A batch in parts of `count` rows. A part of the head's inputs holds only the images of its texts."""
    for start in range(0, len(inputs.get("index", next(iter(inputs.values())))), count):
        part = {name: value[start : start + count] for name, value in inputs.items()}
        if "index" in inputs:
            images, part["index"] = part["index"].unique(return_inverse=True)
            part.update({name: value[images] for name, value in inputs.items() if name.startswith("map_")})
        yield part
