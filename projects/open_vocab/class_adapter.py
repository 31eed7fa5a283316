"""The class adapter in the model folders that release 0.1.0 fine-tuned. It is only read, and `ClassHeads` add to it."""

import torch
from torch import Tensor, nn

from dq_detr.memory import cell_centres
from mmground.models.layers import mlp


class ClassAdapter(nn.Module):
    """From a proposer's maps to a correction of each class's logit and of each cell's box."""

    def __init__(self, in_channels: int, key_channels: int, num_classes: int, width: int = 256) -> None:
        super().__init__()
        self.project = nn.Linear(in_channels + key_channels + 4, width)
        self.local = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1, groups=width) for _ in range(2))
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width)) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.logits, self.box = nn.Linear(width, num_classes), nn.Linear(width, 4)
        self.requires_grad_(False)

    def forward(self, features: Tensor, keys: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(N, H, W, classes) corrections and (N, H, W, 4) boxes. A padded cell has a box of no width."""
        is_image = boxes[:, 2] > 0
        centres = cell_centres(~is_image).reshape(*is_image.shape, 2)
        cell, boxes = 2 * centres[:, :1, :1], boxes.permute(0, 2, 3, 1)
        middle, size = boxes[..., :2], boxes[..., 2:].clamp(min=1e-3)
        shape = torch.cat([((middle - centres) / cell).clamp(-4, 4), (size / cell).log()], -1)
        cells = self.project(torch.cat([torch.cat([features, keys], 1).permute(0, 2, 3, 1), shape], -1))
        for local, block in zip(self.local, self.blocks, strict=True):
            cells = cells + local((cells * is_image[..., None]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            cells = cells + block(cells)
        cells = self.norm(cells)
        shift, growth = (0.25 * self.box(cells).float()).chunk(2, -1)
        moved = torch.cat([middle + 0.5 * shift * (size + cell), size * growth.clamp(max=4).exp()], -1)
        return self.logits(cells), moved
