"""A whole model as one ONNX file, with its tokenizer and its preprocessing beside it."""

import json
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from mmground.errors import GroundingError
from mmground.export.preprocessing import describe_preprocessing, tokenizer_json
from mmground.files import atomic_path
from mmground.models import GroundingDetector, ImageFeatures, Tokens
from mmground.models.probes import probe_pixels, probe_tokens
from mmground.runtime.folding import folded_stages, shallow_copy
from mmground.runtime.sessions import RUNTIME_ERRORS, Session
from mmground.runtime.tracing import trace

FILES = ("model.onnx", "tokenizer.json", "preprocessing.json")
TOLERANCE = 1e-3
_ATTEMPTS = 4
_PROTOBUF_BYTES = 2**31 - 2**26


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


@dataclass(frozen=True)
class Check:
    """The largest difference between ONNX Runtime and PyTorch on a batch, after `ties` other batches of its sizes."""

    sizes: Sizes
    error: float
    ties: int


TRACED = Sizes(2, 96, 160, (6, 3, 4))


def export_model(model: Any, cfg: Config, folder: str | os.PathLike[str]) -> list[Check]:
    """Write `FILES` into `folder`, but only once the ONNX model has matched `model`, which is on the CPU."""
    if not isinstance(model, GroundingDetector):
        raise GroundingError(f"an export needs a `GroundingDetector`, and {type(model).__name__} is none")
    if sum(parameter.nbytes for parameter in model.parameters()) > _PROTOBUF_BYTES:
        raise GroundingError("the model's weights are past the 2 GB that one ONNX file can hold")
    preprocessing = describe_preprocessing(model, cfg)
    content = _onnx_model(folded_stages(model).model)
    width, height = (preprocessing["resize"] or {}).get("size", (224, 224))
    batches = (Sizes(1, height, width, (11,)), Sizes(3, 203, 131, (1, 14, 5, 2, 8)))
    try:
        session, plain = Session(content), shallow_copy(model)
        checks = [_check(session, plain, sizes) for sizes in batches]
    except RUNTIME_ERRORS as error:
        cause = str(error).partition("\n")[0][:300]
        raise GroundingError(f"the ONNX model fails at another size than it was traced at: {cause}") from error
    contents = content, tokenizer_json(model).encode(), (json.dumps(preprocessing, indent=2) + "\n").encode()
    with ExitStack() as stack:  # an older export is replaced only when all of the new one is written
        for name, data in zip(FILES, contents, strict=True):
            stack.enter_context(atomic_path(Path(folder, name))).write_bytes(data)
    return checks


def made_up_inputs(model: GroundingDetector, sizes: Sizes, seed: int = 0) -> dict[str, Tensor]:
    tokens = probe_tokens(model, sizes.words, seed)
    return {
        "pixels": probe_pixels(sizes.images, *model.probe_size(sizes.height, sizes.width), seed),
        "image_index": torch.arange(len(sizes.words)) % sizes.images,
        "input_ids": tokens.ids,
        "is_token": tokens.is_token,
        "is_word": tokens.is_word,
    }


@torch.no_grad()
def answer(
    model: GroundingDetector, pixels: Tensor, image_index: Tensor, input_ids: Tensor, is_token: Tensor, is_word: Tensor
) -> dict[str, Tensor]:
    """What the ONNX model computes."""
    tokens = Tokens.traced(input_ids, is_token, is_word)
    texts = tokens.encoded(model.encode_tokens(tokens))
    return model.named_outputs(model.ground(ImageFeatures(model.extract_feat(pixels), index=image_index), texts), texts)


def _onnx_model(model: GroundingDetector) -> bytes:
    inputs = made_up_inputs(model, TRACED)
    outputs = answer(model, **inputs)
    axes = {name: {0: "texts", 1: "tokens"} for name in ("input_ids", "is_token", "is_word")}
    axes |= {"pixels": {0: "images", 2: "height", 3: "width"}, "image_index": {0: "texts"}}
    axes |= {name: {0: "texts", **{n: f"{name}_{n}" for n in range(1, value.dim())}} for name, value in outputs.items()}
    graph = trace(model, lambda *values: list(answer(model, *values).values()), inputs, list(outputs), axes)
    return graph.with_weights().SerializeToString()


def _check(session: Session, model: GroundingDetector, sizes: Sizes) -> Check:
    """Both models rank and threshold, so rounding can tip a near tie. A fault shows in every batch, and a tie not."""
    for seed in range(_ATTEMPTS):
        inputs = made_up_inputs(model, sizes, seed)
        expected = answer(model, **inputs)
        errors = {name: _error(value, expected[name]) for name, value in zip(expected, session(inputs), strict=True)}
        name = max(errors, key=lambda name: errors[name])
        if errors[name] <= TOLERANCE:
            return Check(sizes, errors[name], seed)
    raise GroundingError(
        f"the ONNX model's `{name}` differs from PyTorch's by {errors[name]:.2g} on {sizes}, past the limit of "
        f"{TOLERANCE:g}; nothing was written"
    )


def _error(value: Tensor, expected: Tensor) -> float:
    """Absolute for outputs up to 1, as boxes and scores are; relative to the largest for others."""
    if value.shape != expected.shape:
        return math.inf
    value, expected = value.double(), expected.double()
    return float(((value - expected).abs().max() / expected.abs().max().clamp(min=1)).nan_to_num(math.inf, math.inf))
