"""Masks for a head that predicts them: its targets, and the way from its logits to mmdet's `masks`."""

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.samples import sample_name
from mmground.models.targets import Targets

_MASKS_AT_ONCE = 32


def mask_targets(targets: Targets, size: torch.Size) -> Tensor:
    """(B, G, *size): the share of each cell that each true mask covers, on a grid over the unpadded image."""
    result = targets.boxes.new_zeros((*targets.is_real.shape, *size))
    for row, sample in enumerate(targets.samples):
        if not targets.sizes[row]:
            continue
        if "masks" not in sample.gt_instances:
            raise GroundingError(
                f"{sample_name(sample)}: it has no masks; set `masks=True` in the data set, and `with_mask=True` in "
                "LoadAnnotations"
            )
        height, width = sample.img_shape[:2]
        masks = sample.gt_instances.masks.to_tensor(result.dtype, result.device)
        result[row, : len(masks)] = F.adaptive_avg_pool2d(masks[:, :height, :width], (size[0], size[1]))
    return result


def paste_masks(instances: InstanceData, sample: DetDataSample, rescale: bool) -> None:
    """Replace `query_masks`, (N, h, w) logits over the network's input, by mmdet's (N, H, W) bool `masks`.

    With `rescale` these have the original image's pixels, by the rule of `restore_boxes`.
    """
    meta = sample.metainfo if rescale else {}
    height, width = meta.get("ori_shape", sample.img_shape)[:2]
    centres = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1) + 0.5
    centres = centres * torch.tensor(meta.get("scale_factor", (1, 1))) + torch.tensor(meta.get("pad_offset", (0, 0)))
    grid = (2 * centres / torch.tensor(sample.img_shape[1::-1]) - 1).float()[None]
    parts = instances.pop("query_masks")[None].split(_MASKS_AT_ONCE, 1)
    instances.masks = torch.cat([F.grid_sample(part, grid, "bilinear", "border", False)[0] > 0 for part in parts])
