"""Small questions that models ask of a `DetDataSample`."""

from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.spans import given_phrases as given_phrases


def sample_name(sample: DetDataSample) -> str:
    """How an error message names a sample."""
    img_id, path = sample.get("img_id"), sample.get("img_path")
    name = f"the text {sample.text[:60]!r}" if img_id is None else f"sample {img_id!r}"
    return f"{name} ({path})" if path else name


def restore_boxes(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Map xyxy boxes from the network's input to the original image, and clip them to it.

    The test pipeline is taken to have scaled by `scale_factor` (x, y) and then shifted by `pad_offset` (left, top).
    """
    offset = boxes.new_tensor(sample.get("pad_offset", (0, 0))).repeat(2)
    scale = boxes.new_tensor(sample.get("scale_factor", (1, 1))).repeat(2)
    height, width = sample.get("ori_shape", sample.img_shape)[:2]
    return ((boxes - offset) / scale).clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))
