"""The default stages: the model's own results, from a copy with conv-BN fusion, channels last and oneDNN."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mmground.engine.onednn_attention import onednn_attention
from mmground.errors import first_line
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures, Tokens
from mmground.models.cpu_layers import use_cpu_layers
from mmground.models.features import TextOutput
from mmground.models.probes import probe_pixels, probe_tokens, run_stages

_SAME = 1e-2  # a wrong fold is far off, and a GPU's TF32 convolutions are not


class FusedStages:
    """`Stages` over a fused copy, `model`, whose image encoder takes channels last."""

    def __init__(self, model: GroundingDetector, layout: torch.memory_format = torch.channels_last) -> None:
        self.model = model
        self.layout = layout

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        with onednn_attention(batch_inputs):
            return self.model.extract_feat(batch_inputs.contiguous(memory_format=self.layout))

    def encode_tokens(self, tokens: Tokens) -> TextOutput:
        return self.model.encode_tokens(tokens)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        return self.model.ground(images, texts)


def shallow_copy(model: GroundingDetector) -> GroundingDetector:
    """New modules in evaluation mode, around the same tensors, tokenizer and `test_cfg`."""
    shared = itertools.chain(model.parameters(), model.buffers(), (model.tokenizer, model.test_cfg))
    twin = copy.deepcopy(model, {id(item): item for item in shared})
    twin.eval()
    return twin


@torch.no_grad()
def fused_stages(model: GroundingDetector) -> FusedStages:
    """Fold a copy of `model`. If that changes the outputs on a made-up sample, the copy is left as it was."""
    stages = FusedStages(shallow_copy(model), torch.contiguous_format)
    pixels = probe_pixels(1, *model.probe_size(64, 96)).to(next(model.parameters()))
    tokens = probe_tokens(model, (3,))
    expected: list[Tensor] = []

    def run() -> tuple[Tensor, ...]:
        return run_stages(stages, pixels, tokens, torch.zeros(1, dtype=torch.long))

    try:
        pairs = conv_norm_pairs(stages.model, lambda: expected.extend(run()))
        fold(stages.model, pairs)
        for part in filter(None, (stages.model.backbone, stages.model.neck)):
            _to_channels_last(part)
        stages.layout = torch.channels_last
        use_cpu_layers(stages.model)
        if all(_is_same(*pair) for pair in zip(run(), expected, strict=True)):
            return stages
        cause = "that changes its outputs"
    except (RuntimeError, ValueError, AssertionError) as error:  # such as an encoder for one image size only
        cause = first_line(error)
    print_log(f"The model runs without folded batch norm and channels last: {cause}", "current")
    return FusedStages(shallow_copy(model), torch.contiguous_format)


def conv_norm_pairs(model: nn.Module, run: Callable[[], object]) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """The convolutions and batch norms that only ever meet each other during `run`, the one straight after the other.

    The order in which a module declares its children does not tell: a pre-activation block has the same order.
    """
    partners: dict[nn.Module, list[nn.Module | None]] = defaultdict(list)
    last: list[Any] = []

    def after_conv(conv: nn.Module, inputs: Any, output: Tensor) -> None:
        partners[conv].append(None)
        last[:] = [conv, output, output.clone()]

    def before_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        follows = bool(last) and inputs[0] is last[1] and torch.equal(inputs[0], last[2])  # no in-place activation
        partners[norm].append(last[0] if follows else None)
        if follows:
            partners[last[0]][-1] = norm

    hooks = [m.register_forward_hook(after_conv) for m in model.modules() if isinstance(m, nn.Conv2d)]
    hooks += [m.register_forward_pre_hook(before_norm) for m in model.modules() if _has_statistics(m)]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    only: dict[Any, Any] = {module: met[0] for module, met in partners.items() if len(set(met)) == 1}
    convs = [module for module in only if isinstance(module, nn.Conv2d)]
    return [(conv, only[conv]) for conv in convs if only.get(only[conv]) is conv]


def fold(model: nn.Module, pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]]) -> None:
    """Give each convolution new tensors that include its norm, and take the norm out."""
    for conv, norm in pairs:
        statistics: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    folded = {norm for _, norm in pairs}
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in folded:
                setattr(parent, name, nn.Identity())


def _has_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is not None


def _to_channels_last(part: nn.Module) -> None:
    for conv in part.modules():
        if isinstance(conv, nn.Conv2d):  # `Module.to` would change the tensors that the copy shares
            conv.weight = nn.Parameter(conv.weight.contiguous(memory_format=torch.channels_last), requires_grad=False)


def _is_same(value: Tensor, expected: Tensor) -> bool:
    value, expected = value.float().nan_to_num(), expected.float().nan_to_num()
    return value.shape == expected.shape and bool((value - expected).norm() <= _SAME * expected.norm())
