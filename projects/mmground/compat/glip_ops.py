"""Fault: GLIP's head calls two compiled ops, which mmcv-lite lacks. Remedy: the same in plain PyTorch, more slowly."""

from typing import Any

import torch
import torch.nn.functional as F
from mmcv.ops import ModulatedDeformConv2d
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch import Tensor


class SampledDeformConv(ModulatedDeformConv2d):
    """The head's 3x3 modulated deformable convolution, with a padding of 1 and one group."""

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        height, width = x.shape[2:]
        rows, columns = (torch.arange(0, side, self.stride[0], device=x.device) for side in (height, width))
        shape = (len(x), 9, -1, len(rows), len(columns))
        cells = 9 * len(rows) * len(columns)
        # GLIP hands a small level the offsets of a larger one, of which the compiled op reads the first numbers.
        dy, dx = offset.flatten(1)[:, : 2 * cells].reshape(shape).float().unbind(2)  # (N, 9, h, w) each
        taps = torch.arange(9, device=x.device)[:, None, None]
        ys, xs = rows[:, None] + taps // 3 - 1 + dy, columns + taps % 3 - 1 + dx
        grid = torch.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], -1)
        sampled = F.grid_sample(x.float(), grid.flatten(1, 2), align_corners=False).unflatten(2, (9, -1))
        weighted = sampled * mask.flatten(1)[:, :cells].reshape(dy.shape)[:, None]  # (N, C, 9, h, w)
        return F.conv2d(weighted.flatten(1, 2).type_as(x), self.weight.flatten(1)[..., None, None], self.bias)


def post_process(original: Any, head: Any, results: InstanceData, cfg: Any, **options: Any) -> InstanceData:
    """The head's `_bbox_post_process`, with NMS within each label."""
    if not options.get("with_nms", True) or cfg.nms.keys() != {"type", "iou_threshold"} or cfg.nms.type != "nms":
        return original(head, results, cfg, **options)
    found = original(head, results, cfg, **options | {"with_nms": False})
    rest, kept = found.scores.argsort(descending=True), list[int]()
    while len(rest) and len(kept) < cfg.max_per_img:
        best, rest = rest[:1], rest[1:]
        kept.append(int(best))
        is_apart = bbox_overlaps(found.bboxes[best], found.bboxes[rest])[0] <= cfg.nms.iou_threshold
        rest = rest[is_apart | (found.labels[rest] != found.labels[best])]
    return found[rest.new_tensor(kept)]
