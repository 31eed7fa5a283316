"""`fast=True`: each stage takes the fastest backend for this hardware that agrees with fp32 on its first samples."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from onnx import helper
from torch import Tensor
from tqdm import tqdm

from mmground.compat import allocator
from mmground.engine.conv_bn_fusion import FusedStages
from mmground.errors import first_line
from mmground.models import ImageFeatures, TextFeatures, Tokens
from mmground.models.features import as_tuple
from mmground.toolkit.deploy.attention_rewrite import fuse_attention
from mmground.toolkit.deploy.graph_cache import GraphFolder, model_key
from mmground.toolkit.deploy.onnx_engine import RuntimeEngine, embedding_tables
from mmground.toolkit.deploy.quantization.graph import Quantiser
from mmground.toolkit.deploy.sessions import RUNTIME_ERRORS
from mmground.toolkit.deploy.stage_calls import (
    Engine,
    GroundCall,
    ImageCall,
    Inputs,
    StageCall,
    TextCall,
    ground_inputs,
    split_rows,
    text_inputs,
)
from mmground.toolkit.deploy.tracing import Graph, trace
from mmground.utils import hardware

MIN_BF16_WEIGHTS = 5_000_000  # a smaller stage spends its time elsewhere, and would lose precision for nothing
_CALIBRATION_ROWS = 8
_FORMAT = 6  # raise it when the same model should give another file
FLOORS = {"image": 0.8, "text": 0.9, "head": 0.9}  # of a path that lowers the precision
EXACT_FLOOR = 0.999  # of one that does not
PLAIN = "PyTorch fp32"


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


def agreement(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """1 - |output - expected| / |expected| in the Euclidean norm, for the worst output of the worst sample; from 0."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return 0.0
    errors = []
    for output, wanted in zip(outputs, expected, strict=True):
        output, wanted = (values.cpu().double().reshape(len(values), -1) for values in (output, wanted))
        errors.append((output - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30))
    return float((1 - torch.cat(errors)).nan_to_num(0).min().clamp(min=0))


@dataclass
class BackendChoice:
    """The path that a stage took, and why it did not take each faster one."""

    engine: Engine
    label: str = PLAIN
    agreement: float = 1.0
    refused: list[str] = field(default_factory=list)


class FastStages:
    """`Stages` that choose their paths at their first call, say so on standard error, and keep that in `choices`."""

    def __init__(self, plain: FusedStages) -> None:
        self.plain = plain
        self.choices: dict[str, BackendChoice] = {}
        self._on_trial: dict[str, Iterator[Backend]] = {}
        self._device = next(plain.model.parameters()).device
        self._folder = cache(lambda: GraphFolder(model_key(plain.model)))

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self._run(ImageCall(self.plain), {"pixels": batch_inputs})

    def extract_each(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """`extract_feat` for batches of different sizes, which calibrate together and may run side by side."""
        if not batches:
            return []
        call, inputs = ImageCall(self.plain), [{"pixels": pixels} for pixels in batches]
        self._settle(call, inputs)
        if isinstance(engine := self.choices[call.name].engine, RuntimeEngine):
            with suppress(*RUNTIME_ERRORS):  # one at a time, the batch that fails falls back on PyTorch
                return engine.each(inputs)
        return [self._call_engine(call, each) for each in inputs]

    def encode_tokens(self, tokens: Tokens) -> tuple[Tensor, ...]:
        if tokens.is_class is not None and tokens.is_class.all():  # encoded once, and its error would meet every image
            return as_tuple(self.plain.encode_tokens(tokens))
        inputs = {name: part.to(self._device) for name, part in text_inputs(tokens).items()}
        return self._run(TextCall(self.plain), inputs)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        if images.is_padding is not None:  # a traced head takes whole images only
            return self.plain.ground(images, texts)
        model = self.plain.model
        traced = images if model.traces_pixels else replace(images, pixels=None)
        outputs = self._run(GroundCall(self.plain), ground_inputs(traced, texts))
        if traced.pixels is not images.pixels and model.named_outputs(outputs, texts)["needs_pixels"].any():
            return self.plain.ground(images, texts)
        return outputs

    def _run(self, call: StageCall, inputs: Inputs) -> tuple[Tensor, ...]:
        self._settle(call, [inputs])
        return self._call_engine(call, inputs)

    @torch.no_grad()
    def _settle(self, call: StageCall, batches: Sequence[Inputs]) -> None:
        if call.name not in self.choices:
            self.choices[call.name] = BackendChoice(call)
            self._choose(call, batches[0], backends(call, batches, self._folder), "first")
        elif call.name in self._on_trial:
            self._choose(call, batches[0], self._on_trial.pop(call.name), "next")

    @torch.no_grad()
    def _call_engine(self, call: StageCall, inputs: Inputs) -> tuple[Tensor, ...]:
        choice = self.choices[call.name]
        try:
            return choice.engine(inputs)
        except Exception as error:  # a trace or a compiler may fail on a shape that it has not met
            if choice.label == PLAIN:
                raise
            outputs = call(inputs)
            _say(f"{call.name}: these samples run in {PLAIN}, as {choice.label} failed: {first_line(error)}")
            return outputs

    def _choose(self, call: StageCall, inputs: Inputs, remaining: Iterator[Backend], which: str) -> None:
        """Take the first path that passes. One that was fitted to these samples must also pass on the next."""
        expected, choice = call(inputs), self.choices[call.name]
        choice.engine, choice.label, choice.agreement = call, PLAIN, 1.0

        def refuse(reason: str) -> None:
            choice.refused.append(reason)
            _say(f"{call.name}: {reason}; stepping back")

        for backend in remaining:
            allocator.release_unused_memory()  # tracing comes on top of whatever the last stage has left
            try:
                engine = backend.build()
                score = 1.0 if engine is None else agreement(engine(inputs), expected)
            except Exception as error:  # exporters, compilers and runtimes each have their own kinds
                refuse(f"{backend.label} failed: {first_line(error)}")
                continue
            floor = EXACT_FLOOR if backend.is_exact else FLOORS[call.name]
            compared = f"agreement with fp32 {score:.1%} on the {which} {len(expected[0])} (floor {floor:.1%})"
            if score < floor:
                refuse(f"{backend.label}, {compared}")
                continue
            try:
                backend.keep()
            except OSError as error:
                _say(f"cannot write the cache, so the next run starts slowly too (MMGROUND_CACHE moves it): {error}")
            if engine is not None:
                choice.engine, choice.label, choice.agreement = engine, backend.label, score
                if backend.is_fitted:
                    again = Backend(backend.label, backend.is_exact, lambda built=engine: built)  # type: ignore[misc]
                    self._on_trial[call.name] = itertools.chain([again], remaining)
                _say(f"{call.name}: {backend.label}, {compared}")
                allocator.release_unused_memory()
                return
        _say(f"{call.name}: {PLAIN}")


def _say(message: str) -> None:
    tqdm.write(f"fast {message}", file=sys.stderr)
