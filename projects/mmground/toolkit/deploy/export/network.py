"""What an exported model computes, on made-up inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.formats.class_lists import class_caption
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures, Tokens
from mmground.models.probes import probe_pixels, probe_tokens
from mmground.toolkit.deploy.tracing import Graph, trace
from mmground.toolkit.inference.prompts import alternatives

MAP = "image_map_"  # the outputs that mark the end of the image encoder in a traced model
_TOKENS = ("input_ids", "is_token", "is_word")


@dataclass(frozen=True)
class Sizes:
    """The sizes of a made-up batch."""

    images: int
    height: int
    width: int
    words: tuple[int, ...]  # of each text

    def __str__(self) -> str:
        lengths = ", ".join(map(str, self.words))
        return f"{self.images} x {self.width}x{self.height} pixels, texts of {lengths} words"


TRACED = Sizes(2, 96, 160, (6, 3, 4))


class Network:
    """A model as one function of tensors. With `classes`, it holds their text features in place of its text encoder."""

    @torch.no_grad()
    def __init__(self, model: GroundingDetector, classes: Mapping[str, str] | None = None) -> None:
        self.model = model
        self.fixed_texts: list[str] | None = None
        self._fixed: TextFeatures | None = None
        if classes:
            prompts = [prompt for pair in classes.items() for prompt in alternatives(*pair)]
            text, phrases = class_caption(prompts)
            sample = DetDataSample(metainfo={"text": text, "tokens_positive": phrases, "class_prompts": prompts})
            self.fixed_texts = [row.text for row in model.prompts(sample)]
            self._fixed = model.encode_texts([sample])[0]
            model.fix_classes(self._fixed)

    def made_up_inputs(self, sizes: Sizes, seed: int = 0) -> dict[str, Tensor]:
        rows, pixels = torch.arange(len(sizes.words)), self.model.probe_size(sizes.height, sizes.width)
        inputs = {"pixels": probe_pixels(sizes.images, *pixels, seed), "image_index": rows % sizes.images}
        if self.fixed_texts:
            return inputs | {"text_index": (rows + seed) % len(self.fixed_texts)}
        tokens = probe_tokens(self.model, sizes.words, seed)
        inputs.update(zip(_TOKENS, (tokens.ids, tokens.is_token, tokens.is_word), strict=True))
        return inputs | {"is_class": rows % 3 == 1}

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor], with_maps: bool = False) -> dict[str, Tensor]:
        if self._fixed is None:
            tokens = Tokens.traced(*(inputs[name] for name in (*_TOKENS, "is_class")))
            texts = tokens.encoded(self.model.encode_tokens(tokens))
        else:
            texts = self._fixed[inputs["text_index"]]
        maps = self.model.extract_feat(inputs["pixels"])
        pixels = inputs["pixels"] if self.model.traces_pixels else None
        outputs = self.model.ground(ImageFeatures(maps, index=inputs["image_index"], pixels=pixels), texts)
        named = self.model.named_outputs(outputs, texts)
        return named | {f"{MAP}{level}": values for level, values in enumerate(maps) if with_maps}

    def traced(self) -> Graph:
        """Its last outputs are the image's maps."""
        inputs = self.made_up_inputs(TRACED)
        axes = {name: {0: "texts", 1: "tokens"} if name in _TOKENS else {0: "texts"} for name in inputs}
        axes["pixels"] = {0: "images", 2: "height", 3: "width"}
        if "is_class" in axes:
            axes["is_class"] = {0: "marks"}
        outputs = self(inputs, with_maps=True)
        for name, value in outputs.items():
            axes[name] = {axis: f"{name}_{axis}" for axis in range(1, value.dim())}
            axes[name][0] = "images" if name.startswith(MAP) else "texts"

        def run(*values: Tensor) -> list[Tensor]:
            return list(self(dict(zip(inputs, values, strict=True)), with_maps=True).values())

        return trace(self.model, run, inputs, list(outputs), axes)
