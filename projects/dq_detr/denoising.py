"""Anchor denoising (DN-DETR): noised true boxes as extra pairs that must recover their box and phrase."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.queries import Queries
from mmground.models.targets import Targets


def noise_boxes(boxes: Tensor, scale: float) -> Tensor:
    """Move each centre by up to scale / 2 of the box's size, and change each side by up to `scale` of it."""
    size = boxes[..., 2:]
    return (boxes + (2 * torch.rand_like(boxes) - 1) * torch.cat([size / 2, size], -1) * scale).clamp(1e-4, 1)


def denoising_mask(num_queries: int, num_groups: int, is_real: Tensor) -> Tensor:
    """(B, L, L), True where the row sees the column: ordinary pairs first, then the groups.

    Everyone sees the ordinary pairs. A group's real slots are seen by that group alone, and padding by nobody.
    """
    group = torch.arange(1, num_groups + 1, device=is_real.device).repeat_interleave(is_real.shape[1])
    group = F.pad(group, (num_queries, 0))
    is_present = F.pad(is_real.repeat(1, num_groups), (num_queries, 0), value=True)
    return ((group[None] == 0) | (group[:, None] == group[None])) & is_present[:, None]


class Denoising(nn.Module):
    """Appends `num_groups` noised copies of the targets to the queries, for the whole batch at once.

    Args:
        content_std: The spread of their content at the start. At 1, as for DN-DETR's label embedding, the decoder can
            tell them from ordinary queries from the first step.
    """

    def __init__(
        self,
        embed_dims: int,
        num_members: int,
        num_groups: int = 5,
        noise_scale: float = 0.4,
        content_std: float = 0.02,
    ) -> None:
        super().__init__()
        self.content = nn.Parameter(content_std * torch.randn(num_members, 1, embed_dims))
        self.num_groups = num_groups
        self.noise_scale = noise_scale

    def forward(self, queries: Queries, targets: Targets) -> Queries:
        anchors = noise_boxes(targets.boxes.repeat(1, self.num_groups, 1), self.noise_scale)
        batch, count = anchors.shape[:2]
        return Queries(
            content=torch.cat([queries.content, self.content.expand(batch, -1, count, -1)], 2),
            anchors=torch.cat([queries.anchors, anchors], 1),
            text_anchors=None if queries.text_anchors is None else torch.cat([queries.text_anchors, anchors], 1),
            may_attend=denoising_mask(queries.anchors.shape[1], self.num_groups, targets.is_real),
            phrase_prior=None if queries.phrase_prior is None else F.pad(queries.phrase_prior, (0, 0, 0, count)),
        )
