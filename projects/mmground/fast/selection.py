"""`fast=True`: each stage takes the fastest path that agrees with fp32 on its first samples."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from tqdm import tqdm

from mmground.fast.folding import FoldedStages
from mmground.fast.paths import Path, paths
from mmground.fast.stage_calls import Engine, GroundCall, ImageCall, Inputs, StageCall, TextCall, ground_inputs
from mmground.fast.store import ModelStore, model_key
from mmground.models import ImageFeatures, TextFeatures, Tokens

FLOOR = 0.85  # of a path that lowers the precision
EXACT_FLOOR = 0.999  # of one that does not
PLAIN = "PyTorch fp32"


def agreement(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """1 - |output - expected| / |expected| in the Euclidean norm, for the worst output of the worst sample; from 0."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return 0.0
    errors = []
    for output, wanted in zip(outputs, expected, strict=True):
        output, wanted = (values.double().reshape(len(values), -1) for values in (output, wanted))
        errors.append((output - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30))
    return float((1 - torch.cat(errors)).nan_to_num(0).min().clamp(min=0))


@dataclass
class Choice:
    """The path that a stage took, and why it did not take each faster one."""

    engine: Engine
    label: str = PLAIN
    agreement: float = 1.0
    refused: list[str] = field(default_factory=list)


class FastStages:
    """`Stages` that choose their paths at their first call, say so on standard error, and keep that in `choices`."""

    def __init__(self, plain: FoldedStages) -> None:
        self.plain = plain
        self.choices: dict[str, Choice] = {}
        self._device = next(plain.model.parameters()).device
        self._store = cache(lambda: ModelStore(model_key(plain.model)))

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self._run(ImageCall(self.plain), {"pixels": batch_inputs})

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        inputs = {"ids": tokens.ids.to(self._device), "is_token": tokens.is_token.to(self._device)}
        return self._run(TextCall(self.plain), inputs)[0]

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        if images.is_padding is not None:  # a traced head takes whole images only
            return self.plain.ground(images, texts)
        return self._run(GroundCall(self.plain), ground_inputs(images, texts))

    @torch.no_grad()
    def _run(self, call: StageCall, inputs: Inputs) -> tuple[Tensor, ...]:
        if call.name not in self.choices:
            self.choices[call.name] = self._choose(call, inputs)
        engine = self.choices[call.name].engine
        try:
            return engine(inputs)
        except Exception as error:  # a trace or a compiler may fail on a shape that it has not met
            if engine == call:
                raise
            outputs = call(inputs)
            _say(f"{call.name}: these samples run in {PLAIN}, as {self.choices[call.name].label} {_failure(error)}")
            return outputs

    def _choose(self, call: StageCall, first: Inputs) -> Choice:
        expected, choice = call(first), Choice(call)
        for path in paths(call, first, self._store):
            try:
                engine = path.build()
                score = 1.0 if engine is None else agreement(engine(first), expected)
            except Exception as error:  # exporters, compilers and runtimes each have their own kinds
                choice.refused.append(f"{path.label} {_failure(error)}")
                continue
            floor = EXACT_FLOOR if path.is_exact else FLOOR
            if score < floor:
                choice.refused.append(f"{path.label} agrees to {score:.1%}, under the floor of {floor:.1%}")
                continue
            _keep(path)
            if engine is not None:
                choice.engine, choice.label, choice.agreement = engine, path.label, score
                break
        for reason in choice.refused:
            _say(f"{call.name}: {reason}; stepping back")
        if choice.label == PLAIN:
            _say(f"{call.name}: {PLAIN}")
        else:
            compared = f"{choice.agreement:.1%} on the first {len(expected[0])} (floor {floor:.1%})"
            _say(f"{call.name}: {choice.label}, agreement with fp32 {compared}")
        return choice


def _keep(path: Path) -> None:
    try:
        path.keep()
    except OSError as error:
        _say(f"cannot write the cache, so the next run starts slowly too (MMGROUND_CACHE moves it): {error}")


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed: {first_line[:300] or type(error).__name__}"


def _say(message: str) -> None:
    tqdm.write(f"fast {message}", file=sys.stderr)
