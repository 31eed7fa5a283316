"""The ways to run a stage on this hardware, fastest first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import torch
from onnx import helper
from torch import Tensor

from mmground.toolkit.deploy.attention_rewrite import fuse_attention
from mmground.toolkit.deploy.graph_cache import GraphFolder
from mmground.toolkit.deploy.onnx_engine import RuntimeEngine, embedding_tables
from mmground.toolkit.deploy.quantization.graph import Quantiser
from mmground.toolkit.deploy.stage_calls import Engine, Inputs, StageCall, split_rows
from mmground.toolkit.deploy.tracing import Graph, trace
from mmground.utils import hardware

MIN_BF16_WEIGHTS = 5_000_000  # a smaller stage spends its time elsewhere, and would lose precision for nothing
_CALIBRATION_ROWS = 8
_FORMAT = 5  # raise it when the same model should give another file


@dataclass
class Backend:
    """One way to run a stage.

    Attributes:
        is_exact: It computes in fp32.
        build: Gives None where the path would gain nothing.
        keep: Stores what was built, once it has passed its comparison.
        is_fitted: It was calibrated on the first samples, so they flatter it.
    """

    label: str
    is_exact: bool
    build: Callable[[], Engine | None]
    keep: Callable[[], None] = lambda: None
    is_fitted: bool = False


def backends(call: StageCall, batches: Sequence[Inputs], store: Callable[[], GraphFolder]) -> Iterator[Backend]:
    """`batches` hold the stage's first samples. Nothing is traced or compiled until a path is built."""
    device = next(iter(batches[0].values())).device.type
    if device == "cuda":
        compiled = partial(torch.compile, call, dynamic=True)
        yield Backend("fp16 with torch.compile", False, lambda: autocast(compiled(), torch.float16))
        yield Backend("fp16", False, lambda: autocast(call, torch.float16))
    elif device == "cpu":
        graph = cache(partial(trace_stage, call))
        limit = int8_limit()
        yield from _kept(store(), call, f"int8-{limit}", lambda: _int8_model(graph(), call, batches, limit))
        if hardware.has_bf16() and _weights_used(call, batches[0]) >= MIN_BF16_WEIGHTS:
            yield Backend("bf16", False, lambda: autocast(call, torch.bfloat16))
        yield from _kept(store(), call, "fp32", lambda: fuse_attention(graph()).with_weights().SerializeToString())


def int8_limit() -> int:
    """The largest weight whose sums cannot saturate on this CPU."""
    return 127 if hardware.has_vnni() else 63


def _weights_used(call: StageCall, first: Inputs) -> int:
    """Of the linear layers and convolutions that a stage runs."""
    used: set[torch.nn.Module] = set()
    layers = (part for part in call.stages.model.modules() if isinstance(part, (torch.nn.Linear, torch.nn.Conv2d)))
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: used.add(layer)))
        call(next(split_rows(first, 1)))
    return sum(parameter.numel() for layer in used for parameter in layer.parameters())


def autocast(engine: Engine, dtype: torch.dtype) -> Engine:
    def run(inputs: Inputs) -> tuple[Tensor, ...]:
        with torch.autocast(next(iter(inputs.values())).device.type, dtype):
            outputs = engine(inputs)
        return tuple(output.float() if output.is_floating_point() else output for output in outputs)

    return run


def trace_stage(call: StageCall) -> Graph:
    inputs = call.example()
    outputs = [f"output_{number}" for number in range(len(call(inputs)))]
    axes = {name: {0: f"{name}_rows"} for name in inputs}
    for name, value in inputs.items():
        free = {4: (2, 3), 3: (1,), 2: (1,), 1: ()}[value.dim()]  # a map's height and width, or a text's length
        axes[name].update({axis: f"{name}_{axis}" for axis in free})
    model = call.stages.model
    graph = trace(model, lambda *values: call(dict(zip(inputs, values, strict=True))), inputs, outputs, axes)
    graph.left_out = frozenset(embedding_tables(call))
    return graph


def _kept(folder: GraphFolder, call: StageCall, kind: str, make: Callable[[], bytes]) -> Iterator[Backend]:
    """The stored model, then a new one. Empty content records that this kind gains the stage nothing."""
    name, precision = f"{call.name}-{kind}-v{_FORMAT}", kind.partition("-")[0]
    label, is_exact = f"ONNX Runtime {precision}", precision == "fp32"
    content = folder.get(name)
    if content == b"":
        return
    if content:
        yield Backend(f"{label} from the cache", is_exact, partial(RuntimeEngine, content, call))
    made = cache(make)

    def build() -> Engine | None:
        return RuntimeEngine(made(), call) if made() else None

    yield Backend(label, is_exact, build, lambda: folder.put(name, made()), not is_exact and call.name != "text")


def _int8_model(graph: Graph, call: StageCall, batches: Sequence[Inputs], limit: int) -> bytes:
    quantiser = Quantiser(graph, limit, call.name)
    if not quantiser.pays:
        return b""
    rows = [row for inputs in batches for row in split_rows(inputs, 1)]
    samples = [*rows[:_CALIBRATION_ROWS], *call.typical(batches[0])]
    model = fuse_attention(quantiser.quantise(samples)).with_weights()
    if quantiser.mixes_rows:
        helper.set_model_props(model, {"one_row": "1"})
    return model.SerializeToString()
