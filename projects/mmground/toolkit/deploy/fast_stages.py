"""`fast=True`: each stage takes the fastest path that agrees with fp32 on its first samples."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from tqdm import tqdm

from mmground.compat import allocator
from mmground.engine.conv_bn_fusion import FusedStages
from mmground.models import ImageFeatures, TextFeatures, Tokens
from mmground.models.features import as_tuple
from mmground.toolkit.deploy.backends import Backend, backends
from mmground.toolkit.deploy.graph_cache import GraphFolder, model_key
from mmground.toolkit.deploy.onnx_engine import RuntimeEngine
from mmground.toolkit.deploy.sessions import RUNTIME_ERRORS
from mmground.toolkit.deploy.stage_calls import (
    Engine,
    GroundCall,
    ImageCall,
    Inputs,
    StageCall,
    TextCall,
    ground_inputs,
    text_inputs,
)

FLOORS = {"image": 0.8, "text": 0.9, "head": 0.9}  # of a path that lowers the precision
EXACT_FLOOR = 0.999  # of one that does not
PLAIN = "PyTorch fp32"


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
        return self._run(GroundCall(self.plain), ground_inputs(images, texts))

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
            _say(f"{call.name}: these samples run in {PLAIN}, as {choice.label} {_failure(error)}")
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
                refuse(f"{backend.label} {_failure(error)}")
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


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed: {first_line[:300] or type(error).__name__}"


def _say(message: str) -> None:
    tqdm.write(f"fast {message}", file=sys.stderr)
