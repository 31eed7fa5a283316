"""A whole model as one ONNX file, with its tokenizer and its preprocessing beside it."""

import io
import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from mmengine.config import Config
from onnx.external_data_helper import set_external_data
from torch import Tensor

from mmground.bundled.folders import ONNX_WEIGHTS, READER
from mmground.errors import GroundingError
from mmground.export.int8 import MAP, quantise_images
from mmground.export.preprocessing import describe_preprocessing, tokenizer_json
from mmground.files import atomic_path
from mmground.images import read_rgb
from mmground.models import GroundingDetector, ImageFeatures, Tokens
from mmground.models.probes import probe_pixels, probe_tokens
from mmground.runtime.folding import folded_stages, shallow_copy
from mmground.runtime.hardware import has_vnni
from mmground.runtime.preprocessing import ImagePreprocessor
from mmground.runtime.sessions import RUNTIME_ERRORS, Session, simplified
from mmground.runtime.tracing import Graph, trace

FILES = ("model.onnx", "tokenizer.json", "preprocessing.json")
TOLERANCE = 1e-3
_ATTEMPTS = 4
_PAGE_BYTES = 2**16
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


def export_model(
    model: Any, cfg: Config, folder: str | os.PathLike[str], int8: Sequence[str | os.PathLike[str]] = ()
) -> list[Check]:
    """Write `FILES` into `folder`, but only once the ONNX model has matched `model`, which is on the CPU.

    Given photographs as `int8`, the image encoder is then quantised: the last one checks it, and the others calibrate.
    """
    if not isinstance(model, GroundingDetector):
        raise GroundingError(f"an export needs a `GroundingDetector`, and {type(model).__name__} is none")
    if sum(parameter.nbytes for parameter in model.parameters()) > _PROTOBUF_BYTES:
        raise GroundingError("the model's weights are past the 2 GB that one ONNX file can hold")
    preprocessing = describe_preprocessing(model, cfg)
    graph = _traced(folded_stages(model).model)
    width, height = (preprocessing["resize"] or {}).get("size", (224, 224))
    batches = (Sizes(1, height, width, (11,)), Sizes(3, 203, 131, (1, 14, 5, 2, 8)))
    try:
        content = _without_maps(graph)
        session, plain = Session(content), shallow_copy(model)
        checks = [_check(session, plain, sizes) for sizes in batches]
    except RUNTIME_ERRORS as error:
        cause = str(error).partition("\n")[0][:300]
        raise GroundingError(f"the ONNX model fails at another size than it was traced at: {cause}") from error
    if int8:
        del session, content
        prepare, made_up = ImagePreprocessor(cfg, model), made_up_inputs(model, Sizes(1, 96, 96, (3,)))
        photographs = [{**made_up, "pixels": prepare(read_rgb(path), str(path)).pixels} for path in int8]
        graph, preprocessing["int8_agreement"] = quantise_images(graph, plain, photographs)
        content, preprocessing["needs_vnni"] = _without_maps(graph), has_vnni()
    files: dict[str, bytes] = {}
    if int8 or cfg.get("export_weights_apart"):
        content, files[ONNX_WEIGHTS] = _weights_apart(content)
        preprocessing["weights_apart"] = True
    contents = content, tokenizer_json(model).encode(), (json.dumps(preprocessing, indent=2) + "\n").encode()
    files.update(zip(FILES, contents, strict=True))
    if model.tokenizer.reader is not None:
        files[READER] = model.tokenizer.reader.to_str().encode()
    with ExitStack() as stack:  # an older export is replaced only when all of the new one is written
        for name, data in files.items():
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
        "is_class": torch.arange(len(sizes.words)) % 3 == 1,
    }


@torch.no_grad()
def answer(
    model: GroundingDetector,
    pixels: Tensor,
    image_index: Tensor,
    input_ids: Tensor,
    is_token: Tensor,
    is_word: Tensor,
    is_class: Tensor,
    *,
    with_maps: bool = False,
) -> dict[str, Tensor]:
    """What the ONNX model computes."""
    tokens = Tokens.traced(input_ids, is_token, is_word, is_class)
    texts, maps = tokens.encoded(model.encode_tokens(tokens)), model.extract_feat(pixels)
    outputs = model.named_outputs(model.ground(ImageFeatures(maps, index=image_index), texts), texts)
    return outputs | {f"{MAP}{level}": values for level, values in enumerate(maps) if with_maps}


def _traced(model: GroundingDetector) -> Graph:
    inputs = made_up_inputs(model, TRACED)
    run = partial(answer, model, with_maps=True)
    outputs = run(*inputs.values())
    axes = {name: {0: "texts", 1: "tokens"} for name in ("input_ids", "is_token", "is_word")}
    axes |= {"pixels": {0: "images", 2: "height", 3: "width"}, "image_index": {0: "texts"}, "is_class": {0: "marks"}}
    for name, value in outputs.items():
        axes[name] = {0: "images" if name.startswith(MAP) else "texts"} | {
            n: f"{name}_{n}" for n in range(1, value.dim())
        }
    return trace(model, lambda *values: list(run(*values).values()), inputs, list(outputs), axes)


def _without_maps(graph: Graph) -> bytes:
    model = graph.with_weights()
    while model.graph.output[-1].name.startswith(MAP):
        model.graph.output.pop()
    for value in model.graph.input:
        if value.name == "is_class":  # with a default, only a program that asks for classes need give it
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([False]), value.name))
    return simplified(model.SerializeToString())


def _weights_apart(content: bytes) -> tuple[bytes, bytes]:
    """The model, and its large tensors as ONNX's external data, which a runtime maps and need not copy."""
    model, weights = onnx.load_model_from_string(content), io.BytesIO()
    for tensor in model.graph.initializer:
        if (size := len(tensor.raw_data)) >= _PAGE_BYTES:
            set_external_data(tensor, ONNX_WEIGHTS, weights.tell(), size)
            weights.writelines([tensor.raw_data, bytes(-size % _PAGE_BYTES)])
            tensor.ClearField("raw_data")
    return model.SerializeToString(), weights.getvalue()


def _check(session: Session, model: GroundingDetector, sizes: Sizes) -> Check:
    """Both models rank and threshold, so rounding can tip a near tie. A fault shows in every batch, and a tie not."""
    for seed in range(_ATTEMPTS):
        inputs = made_up_inputs(model, sizes, seed)
        expected = answer(model, *inputs.values())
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
