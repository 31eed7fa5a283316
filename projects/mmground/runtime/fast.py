"""Faster `Stages` for inference. They belong to an inferencer or a test loop; the model itself is never changed."""

from mmground.engine.conv_bn_fusion import fused_stages
from mmground.models import GroundingDetector, Stages
from mmground.toolkit.deploy import require_onnx

__all__ = ["build_stages"]


def build_stages(model: GroundingDetector, fast: bool = False) -> Stages:
    """Stages for the model's present weights, on its device. Build them anew when either changes.

    Args:
        model: The detector, which is not changed.
        fast: Each stage takes the fastest path for the hardware that agrees with fp32 on its first samples.
            Without it, the stages give the model's own results.

    Returns:
        What `model.predict(..., stages=)` takes.
    """
    stages = fused_stages(model)
    if not fast:
        return stages
    require_onnx("the fast path")

    from mmground.toolkit.deploy.fast_stages import FastStages

    return FastStages(stages)
