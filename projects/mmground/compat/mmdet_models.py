"""Faults of mmdet's Grounding DINO and GLIP: they need transformers 4, fairscale and compiled ops, and misread phrases.

`glip_ops` has the ops, and `mmground.models.mmdet_detectors` reads the phrases.
"""

import functools
from typing import Any

import torch
import transformers
from mmcv.ops import multi_scale_deform_attn
from mmdet.models import GLIP, GroundingDINO
from mmdet.models.dense_heads import atss_vlfusion_head
from mmdet.models.language_models import bert
from mmdet.models.layers.transformer import grounding_dino_layers
from mmengine.utils import digit_version
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.bert.modeling_bert import BertLayer

from mmground.compat import glip_ops, missing_ops
from mmground.compat.mmdet_tools import wrapping
from mmground.models import mmdet_detectors


def _additive(may_attend: Tensor) -> Tensor:
    """From (B, T or 1, T) flags to the (B, 1, T or 1, T) mask that transformers 5 takes as it is."""
    return torch.where(may_attend[:, None].bool(), 0.0, -1e4)


def _with_4d_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs["attention_mask"]
    return args, kwargs | {"attention_mask": _additive(mask) if mask.dim() == 3 else mask}


def _build_bert(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.model.use_kernels = False  # see `custom_kernels`
    self.model.register_forward_pre_hook(_with_4d_mask, with_kwargs=True)


class FusedTextLayer(BertLayer):
    """The text layer of GLIP's early fusion, with the same weights. It leaves out mmdet's clamps at 50,000."""

    def __init__(self, config: Any, **clamps: bool) -> None:
        config._attn_implementation = "eager"
        super().__init__(config)

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        text = inputs["lang"]
        text["hidden"] = super().forward(text["hidden"], _additive(text["masks"][:, None]))
        return inputs


def _recomputed(layer: nn.Module) -> nn.Module:
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return layer


@functools.cache
def install() -> None:
    """Apply each remedy whose fault is present, once."""
    if digit_version(transformers.__version__)[0] >= 5:
        transformers.PreTrainedTokenizerBase.batch_encode_plus = transformers.PreTrainedTokenizerBase.__call__  # type: ignore[attr-defined]
        wrapping(bert.BertEncoder, "__init__")(_build_bert)
        atss_vlfusion_head.BertEncoderLayer = FusedTextLayer
    grounding_dino_layers.checkpoint_wrapper = grounding_dino_layers.checkpoint_wrapper or _recomputed
    if missing_ops.is_needed():
        multi_scale_deform_attn.IS_CUDA_AVAILABLE = False  # so that a GPU takes mmcv's PyTorch version too
        atss_vlfusion_head.ModulatedDeformConv2d = glip_ops.SampledDeformConv
        wrapping(atss_vlfusion_head.ATSSVLFusionHead, "_bbox_post_process")(glip_ops.post_process)
    for model in (GroundingDINO, GLIP):
        wrapping(model, "loss")(mmdet_detectors.loss)
        wrapping(model, "predict")(mmdet_detectors.predict)
