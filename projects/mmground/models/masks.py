"""From the logits of a head that predicts masks to mmdet's `masks`."""

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch.nn import functional as F

_MASKS_AT_ONCE = 32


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
