"""Faster `Stages` for inference. They belong to an inferencer or a test loop; the model itself is never changed."""

from mmground.engine.conv_bn_fusion import fused_stages
from mmground.models import GroundingDetector, Stages
from mmground.toolkit.deploy import require_onnx

__all__ = ["build_stages"]


def build_stages(model: GroundingDetector, fast: bool = False) -> Stages:
    """Stages for the model's present weights, on its device. Build them anew when either changes.

    By default they give the model's own results. With `fast`, each stage takes the fastest path for the hardware
    that agrees with fp32 on the first samples that it gets.
    """
    stages = fused_stages(model)
    if not fast:
        return stages
    require_onnx("the fast path")

    from mmground.toolkit.deploy.fast_stages import FastStages

    return FastStages(stages)
