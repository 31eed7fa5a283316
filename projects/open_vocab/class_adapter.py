"""Teaching a frozen detector some classes of a new domain. Every other word keeps the detector's own answer."""

from collections.abc import Sequence

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.memory import cell_centres
from dq_detr.targets import Targets
from mmground.errors import GroundingError
from mmground.models.layers import mlp
from open_vocab.phrase_finder import PhraseFinder

_CELLS_PER_BOX = 3
_SAME_WORDS = 0.98  # the cosine from which a phrase is a known class; rounding to 8 bits stays above it


class KnownClasses(nn.Module):
    """The vectors by which the classes of an adapter are recognised, as classes and as a sentence's phrases."""

    vectors: Tensor  # (2, K, D)

    def __init__(self, prompts: Sequence[str], finder: PhraseFinder) -> None:
        super().__init__()
        self.prompts = list(prompts)
        own = finder.vectors_of(prompts, are_classes=True)
        self.register_buffer("vectors", torch.stack([own, finder.vectors_of(prompts)]), persistent=False)
        first, second = divmod(int((own @ own.T).triu(1).argmax()), len(prompts))
        if first != second and torch.allclose(own[first], own[second], atol=1e-4):
            raise GroundingError(
                f"the classes {prompts[first]!r} and {prompts[second]!r} read alike; give one a prompt"
            )

    def vectors_of(self, prompts: Sequence[str]) -> Tensor:
        rows = {prompt: row for row, prompt in enumerate(self.prompts)}
        if unknown := [prompt for prompt in prompts if prompt not in rows]:
            raise GroundingError(f"the training data has the class {unknown[0]!r}, which model.classes lacks")
        return self.vectors[0, [rows[prompt] for prompt in prompts]]

    def index_of(self, vectors: Tensor) -> Tensor:
        """(M,): the class that each of the (M, D) vectors names, or -1."""
        likeness, index = (vectors[:, :-1].float() @ self.vectors[..., :-1].transpose(1, 2)).amax(0).max(1)
        return index.masked_fill(likeness <= _SAME_WORDS, -1)


class ClassAdapter(nn.Module):
    """From a proposer's maps to a correction of each class's logit and of each cell's box. Both start at zero."""

    def __init__(
        self, in_channels: int, key_channels: int, num_classes: int, width: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.project = nn.Linear(in_channels + key_channels + 4, width)
        self.local = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1, groups=width) for _ in range(2))
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width)) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.logits, self.box = nn.Linear(width, num_classes), nn.Linear(width, 4)
        for parameter in (*self.logits.parameters(), *self.box.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, keys: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(N, classes, H, W) corrections and (N, 4, H, W) boxes. A padded cell is known by its box of no width."""
        is_image = boxes[:, 2] > 0
        centres = cell_centres(~is_image).reshape(*is_image.shape, 2)
        cell, boxes = 2 * centres[:, :1, :1], boxes.permute(0, 2, 3, 1)
        middle, size = boxes[..., :2], boxes[..., 2:].clamp(min=1e-3)
        shape = torch.cat([((middle - centres) / cell).clamp(-4, 4), (size / cell).log()], -1)
        cells = self.project(torch.cat([self.dropout(torch.cat([features, keys], 1)).permute(0, 2, 3, 1), shape], -1))
        for local, block in zip(self.local, self.blocks, strict=True):
            cells = cells + local((cells * is_image[..., None]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            cells = cells + block(cells)
        cells = self.norm(cells)
        shift, growth = (0.25 * self.box(cells).float()).chunk(2, -1)
        moved = torch.cat([middle + 0.5 * shift * (size + cell), size * growth.clamp(max=4).exp()], -1)
        return self.logits(cells).permute(0, 3, 1, 2), moved.permute(0, 3, 1, 2)


def cell_losses(logits: Tensor, boxes: Tensor, centres: Tensor, targets: Targets) -> dict[str, Tensor]:
    """The losses of each class's (B, S) logits and (B, S, 4) xyxy boxes, whose cells lie at (B, S, 2) `centres`.

    A true box goes to the few cells near its centre whose boxes and scores suit it best; their scores aim at their IoU.
    """
    truth, rows = targets.boxes[targets.rows, targets.slots], targets.rows  # (K, 4), (K,)
    with torch.no_grad():
        iou = bbox_overlaps(bbox_cxcywh_to_xyxy(truth)[:, None], boxes[rows])[:, 0]  # (K, S)
        distance = ((centres[rows] - truth[:, None, :2]) / (truth[:, None, 2:] / 2 + 0.03)).square().sum(-1)
        merit, cells = (3 * (iou + 0.05).log() + 0.3 * F.logsigmoid(logits[rows]) - distance).topk(_CELLS_PER_BOX)
        places, merit, iou = (rows[:, None] * logits.shape[1] + cells).flatten(), merit, iou.gather(1, cells)
        best = merit.new_full((logits.numel(),), -torch.inf).scatter_reduce(0, places, merit.flatten(), "amax")
        weights = (merit - merit[:, :1]).mul(0.5).exp() * (
            merit == best[places].view_as(merit)
        )  # a cell serves one box
        wanted = torch.zeros_like(best).scatter_reduce(0, places, (weights * iou.clamp(min=0.3)).flatten(), "amax")
    errors = F.binary_cross_entropy_with_logits(logits.flatten(), wanted, reduction="none")
    found, truth = boxes.flatten(0, 1)[places], truth.repeat_interleave(_CELLS_PER_BOX, 0)
    giou = 1 - bbox_overlaps(found, bbox_cxcywh_to_xyxy(truth), "giou", is_aligned=True)
    apart = ((bbox_xyxy_to_cxcywh(found) - truth).abs() / (truth[:, 2:].repeat(1, 2) + 0.03)).sum(-1)
    return {
        "loss_class": (errors * (logits.flatten().sigmoid() - wanted).abs().detach()).sum() / targets.count,
        "loss_iou": (weights.flatten() * giou).sum() / targets.count,
        "loss_bbox": 0.25 * (weights.flatten() * apart).sum() / targets.count,
    }
