"""An encoder for several feature levels, whose memory grows linearly with the pixels."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from mmdet.registry import MODELS
from torch import Tensor, nn

from dq_detr.memory import cell_centres, filled_fraction
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.features import flatten_maps, padding_masks
from mmground.models.joint_encoder import EncoderLayer, JointEncoder, encoded_images
from mmground.models.layers import AddNorm, Attention, FeedForward, projection, run_layer


@dataclass
class LevelLayout:
    """Where the S image tokens of L levels lie."""

    shapes: list[tuple[int, int]]  # the height and width of each level
    references: Tensor  # (B, S, L, 2) each token's centre on each padded level
    position: Tensor  # (B, S, C)
    is_image: Tensor  # (B, S)


class DeformableAttention(nn.Module):
    """Each token samples a few points around itself on every level.

    mmcv's module calls a compiled op on a GPU; its plain function, used here, runs anywhere.
    """

    def __init__(self, embed_dims: int, num_heads: int, num_levels: int, num_points: int) -> None:
        super().__init__()
        self.sizes = (num_heads, num_levels, num_points)
        self.offsets = nn.Linear(embed_dims, math.prod(self.sizes) * 2)
        self.weights = nn.Linear(embed_dims, math.prod(self.sizes))
        self.v_proj = projection(embed_dims, embed_dims)
        self.out_proj = projection(embed_dims, embed_dims)
        # Each head starts out looking along a ray of its own, one cell further with each point.
        angles = torch.arange(num_heads) * 2 * math.pi / num_heads
        rays = torch.stack([angles.cos(), angles.sin()], -1)[:, None, None] * torch.arange(1, num_points + 1)[:, None]
        self.offsets.bias.data.copy_(rays.expand(*self.sizes, 2).flatten())
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.normal_(self.weights.weight, std=1e-3)

    def forward(self, tokens: Tensor, layout: LevelLayout) -> Tensor:
        batch, size, _ = tokens.shape
        placed = tokens + layout.position
        value = (self.v_proj(tokens) * layout.is_image[..., None]).view(batch, size, self.sizes[0], -1)
        ones = tokens.new_ones(size, dtype=torch.float32)  # counting them keeps the sizes open in an export
        cells = torch.stack([ones[:side].sum() for shape in layout.shapes for side in shape[::-1]])
        offsets = self.offsets(placed).view(batch, size, *self.sizes, 2) / cells.view(-1, 1, 2)
        weights = self.weights(placed).view(batch, size, self.sizes[0], -1).softmax(-1).view(batch, size, *self.sizes)
        points = layout.references[:, :, None, :, None] + offsets
        return self.out_proj(multi_scale_deformable_attn_pytorch(value.float(), layout.shapes, points, weights))


class MultiScaleLayer(nn.Module):
    """The text reads image and text; the image reads itself sparsely, then the text."""

    def __init__(
        self, embed_dims: int, num_heads: int, feedforward_dims: int, dropout: float, num_levels: int, num_points: int
    ) -> None:
        super().__init__()
        self.text_layer = EncoderLayer(embed_dims, num_heads, feedforward_dims, dropout)
        self.image_attention = DeformableAttention(embed_dims, num_heads, num_levels, num_points)
        self.text_attention = Attention(embed_dims, num_heads, dropout)
        self.add_image = AddNorm(embed_dims, dropout)
        self.add_text = AddNorm(embed_dims, dropout)
        self.ffn = FeedForward(embed_dims, feedforward_dims, dropout)

    def forward(self, image: Tensor, text: Tensor, layout: LevelLayout, is_token: Tensor) -> tuple[Tensor, Tensor]:
        is_visible = torch.cat([layout.is_image, is_token], 1)[:, None, None]
        text = self.text_layer.update_text(text, image, image + layout.position, ImageFeatures(()), is_visible)
        image = self.add_image(image, self.image_attention(image, layout))
        image = self.add_text(image, self.text_attention(image + layout.position, text, text, is_token[:, None, None]))
        return self.ffn(image), text


@MODELS.register_module()
class MultiScaleEncoder(JointEncoder):
    """A `JointEncoder` with deformable attention over several feature levels.

    Args:
        num_levels, num_points: The number of maps, and the points that a head samples on each.
    """

    def __init__(self, *args: Any, num_levels: int = 4, num_points: int = 4, **kwargs: Any) -> None:
        self.sampling = (num_levels, num_points)
        super().__init__(*args, **kwargs)

    def build_layers(self, count: int, *sizes: Any) -> nn.ModuleList:
        self.level_embedding = nn.Parameter(torch.randn(self.sampling[0], sizes[0], 1, 1))
        return nn.ModuleList(MultiScaleLayer(*sizes + self.sampling) for _ in range(count))

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[ImageFeatures, TextFeatures]:
        masks = [
            images.per_text(mask.expand(level.shape[0], -1, -1))
            for mask, level in zip(padding_masks(images), images.maps, strict=True)
        ]
        centres = torch.cat([cell_centres(mask) for mask in masks], 1)
        positions = [self.position(mask) + level for mask, level in zip(masks, self.level_embedding, strict=True)]
        layout = LevelLayout(
            shapes=[(mask.shape[1], mask.shape[2]) for mask in masks],
            references=centres[:, :, None] * torch.stack([filled_fraction(mask) for mask in masks], 1)[:, None],
            position=flatten_maps(tuple(positions)),
            is_image=~torch.cat([mask.flatten(1) for mask in masks], 1),
        )
        image, text = images.per_text(flatten_maps(images.maps)), self.text_input(texts)
        for layer in self.layers:
            image, text = run_layer(layer, self.with_cp, image, text, layout, texts.is_token)
        return encoded_images(image, images), replace(texts, features=text)
