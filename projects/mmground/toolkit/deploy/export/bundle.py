"""A whole model as one ONNX file, with its tokenizer and its preprocessing beside it."""

import copy
import json
import math
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from mmengine.config import Config
from torch import Tensor

from mmground.compat import allocator
from mmground.engine.conv_bn_fusion import fused_stages, shallow_copy
from mmground.errors import GroundingError, first_line
from mmground.models import GroundingDetector
from mmground.toolkit.deploy.export.model_file import lean_session, write_model
from mmground.toolkit.deploy.export.network import MAP, Network, Sizes
from mmground.toolkit.deploy.export.preprocessing import describe_preprocessing, tokenizer_json
from mmground.toolkit.deploy.fast_stages import FLOORS, agreement, int8_limit
from mmground.toolkit.deploy.quantization.graph import Quantiser
from mmground.toolkit.deploy.sessions import RUNTIME_ERRORS, Session
from mmground.toolkit.deploy.tracing import Graph
from mmground.toolkit.inference.preprocessing import ImagePreprocessor
from mmground.toolkit.model_zoo.folders import ONNX_WEIGHTS, READER
from mmground.utils.files import atomic_path
from mmground.utils.hardware import has_vnni
from mmground.utils.images import read_rgb

FILES = ("model.onnx", "tokenizer.json", "preprocessing.json")
TOLERANCE = 1e-3
_ATTEMPTS = 4
_PROTOBUF_BYTES = 2**31 - 2**26


@dataclass(frozen=True)
class Check:
    """The largest difference between ONNX Runtime and PyTorch on a batch, after `ties` other batches of its sizes."""

    sizes: Sizes
    error: float
    ties: int


def export_model(
    model: Any,
    cfg: Config,
    folder: str | os.PathLike[str],
    int8: Sequence[str | os.PathLike[str]] = (),
    classes: Mapping[str, str] | None = None,
) -> list[Check]:
    """Write `FILES` into `folder`, but only once the ONNX model has matched `model`, which is on the CPU.

    Given photographs as `int8`, the image encoder is then quantised: the last one checks it, and the others calibrate.
    Given `classes` with their prompts, the export detects only those, and has no text encoder.
    """
    if not isinstance(model, GroundingDetector):
        raise GroundingError(f"an export needs a `GroundingDetector`, and {type(model).__name__} is none")
    is_apart = bool(int8 or cfg.get("export_weights_apart"))
    if not is_apart and sum(parameter.nbytes for parameter in model.parameters()) > _PROTOBUF_BYTES:
        raise GroundingError("one ONNX file holds 2 GB of weights; give --cfg-options export_weights_apart=True")
    settings = describe_preprocessing(model, cfg, classes)
    classes = settings["classes"] if classes else None  # a tuned class has its own prompt
    plain = Network(shallow_copy(model), classes)
    settings["fixed_texts"] = plain.fixed_texts
    graph = Network(fused_stages(model).model, classes).traced()
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, FILES[0])
        checks = _write_checked(_without_maps(graph), path, plain, (settings["resize"] or {}).get("size", (224, 224)))
        if int8:
            prepare, made_up = ImagePreprocessor(cfg, model), plain.made_up_inputs(Sizes(1, 96, 96, (3,)))
            photographs = [{**made_up, "pixels": prepare(read_rgb(each), str(each)).pixels} for each in int8]
            graph, settings["int8_agreement"] = _quantise_images(graph, plain.model, photographs, path)
            write_model(_without_maps(graph), path)
            settings["needs_vnni"] = has_vnni()
        if is_apart:
            settings["weights_apart"] = True
        else:
            onnx.save(onnx.load(path), path)
            path.with_name(ONNX_WEIGHTS).unlink()
        texts = dict(zip(FILES[1:], (tokenizer_json(model), json.dumps(settings, indent=2) + "\n"), strict=True))
        if model.tokenizer.reader is not None:
            texts[READER] = model.tokenizer.reader.to_str()
        for name, text in texts.items():
            path.with_name(name).write_bytes(text.encode())
        with ExitStack() as stack:  # an older export is replaced only when all of the new one is written
            for file in sorted(path.parent.iterdir()):
                shutil.copyfile(file, stack.enter_context(atomic_path(Path(folder, file.name))))
    return checks


def _without_maps(graph: Graph) -> Graph:
    model = copy.deepcopy(graph.model)
    while model.graph.output[-1].name.startswith(MAP):
        model.graph.output.pop()
    return Graph(model, graph.weights)


def _write_checked(graph: Graph, path: Path, plain: Network, size: Sequence[int]) -> list[Check]:
    batches = (Sizes(1, size[1], size[0], (11,)), Sizes(3, 203, 131, (1, 14, 5, 2, 8)))
    try:
        write_model(graph, path)
        allocator.release_unused_memory()  # of the trace
        session = lean_session(path)
        return [_check(session, plain, sizes) for sizes in batches]
    except RUNTIME_ERRORS as error:
        cause = first_line(error)
        raise GroundingError(f"the ONNX model fails at another size than it was traced at: {cause}") from error


def _check(session: Session, plain: Network, sizes: Sizes) -> Check:
    """Both models rank and threshold, so rounding can tip a near tie. A fault shows in every batch, and a tie not."""
    for seed in range(_ATTEMPTS):
        inputs = plain.made_up_inputs(sizes, seed)
        expected = plain(inputs)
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


@torch.no_grad()
def _quantise_images(
    graph: Graph, model: GroundingDetector, batches: Sequence[Mapping[str, Tensor]], scratch: Path
) -> tuple[Graph, float]:
    """The graph, calibrated on all batches but the last, and how well its maps agree with the model's on that one."""
    maps = [output.name for output in graph.model.graph.output if output.name.startswith(MAP)]
    quantiser = Quantiser(graph, int8_limit(), "image", maps)
    if not quantiser.pays:
        raise GroundingError("int8 would gain this small image encoder nothing; export it without --int8")
    graph = quantiser.quantise(batches[:-1])
    write_model(graph, scratch)
    outputs = lean_session(scratch)(batches[-1])
    score = agreement(outputs[-len(maps) :], model.extract_feat(batches[-1]["pixels"]))
    if score < FLOORS["image"]:
        raise GroundingError(
            f"in int8 the image encoder agrees with fp32 to {score:.1%}, under the floor of {FLOORS['image']:.0%}; "
            "nothing was written"
        )
    return graph, score
