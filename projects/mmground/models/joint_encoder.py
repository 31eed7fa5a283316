"""The encoder that reads image and text tokens as one sequence."""

from dataclasses import replace
from typing import Any

import torch
from mmdet.models.layers import SinePositionalEncoding
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmground.models.features import ImageFeatures, TextFeatures, flatten_maps, padding_masks, unflatten_maps
from mmground.models.layers import AddNorm, Attention, FeedForward, run_layer, sine_code


class TextInput(nn.Module):
    """Bring the text encoder's output to the model's width.

    A `kernel_size` also gives each token its position and its neighbours, which a frozen encoder leaves faint.
    """

    def __init__(
        self, text_dims: int, embed_dims: int, dropout: float, kernel_size: int = 0, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(text_dims, embed_dims)
        self.norm = nn.LayerNorm(embed_dims, eps)
        self.dropout = nn.Dropout(dropout)
        self.context = nn.Conv1d(embed_dims, embed_dims, kernel_size, padding=kernel_size // 2) if kernel_size else None

    def forward(self, texts: TextFeatures) -> Tensor:
        tokens = self.dropout(self.norm(self.linear(texts.features)))
        if self.context is None:
            return tokens
        tokens = tokens * texts.is_token[..., None]
        position = sine_code(texts.is_token.float().cumsum(1)[..., None] / 8, tokens.shape[-1], 100)
        return tokens + self.context(tokens.transpose(1, 2)).transpose(1, 2).relu() + 0.3 * position


class EncoderLayer(nn.Module):
    """DETR's post-norm layer."""

    def __init__(self, embed_dims: int, num_heads: int, feedforward_dims: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(embed_dims, num_heads, dropout)
        self.add = AddNorm(embed_dims, dropout)
        self.ffn = FeedForward(embed_dims, feedforward_dims, dropout)

    def forward(self, tokens: Tensor, position: Tensor, is_visible: Tensor) -> Tensor:
        placed = tokens + position
        return self.ffn(self.add(tokens, self.attention(placed, placed, tokens, is_visible)))

    def update_text(
        self, text: Tensor, image: Tensor, placed_image: Tensor, images: ImageFeatures, is_visible: Tensor
    ) -> Tensor:
        """The text rows of `forward`, with the image's keys and values projected once for all of its captions."""
        attention = self.attention
        key = torch.cat([images.per_text(attention.k_proj(placed_image)), attention.k_proj(text)], 1)
        value = torch.cat([images.per_text(attention.v_proj(image)), attention.v_proj(text)], 1)
        query, key, value = map(attention.heads, (attention.q_proj(text), key, value))
        return self.ffn(self.add(text, attention.attend(query, key, value, is_visible)))


@MODELS.register_module()
class JointEncoder(nn.Module):
    """Self-attention over image and text tokens, with sine positions for the image and none for the text.

    Args:
        text_dims: The width of the text encoder's output.
        with_cp: Recompute each layer in the backward pass.
        update_image: False, beyond the paper, updates only the text, so that captions share their image's tokens.
        text_kernel_size: Beyond the paper; see `TextInput`.
        text_norm_eps: Of the norm that follows the text's projection. MDETR's weights need 1e-12.
        position_temperature: Of the image's sine positions. MDETR has 10,000, and DAB-DETR 20.
    """

    def __init__(
        self,
        text_dims: int,
        embed_dims: int = 256,
        num_layers: int = 6,
        num_heads: int = 8,
        feedforward_dims: int = 2048,
        dropout: float = 0.1,
        text_dropout: float = 0.1,
        with_cp: bool = False,
        update_image: bool = True,
        text_kernel_size: int = 0,
        text_norm_eps: float = 1e-5,
        position_temperature: int = 10000,
    ) -> None:
        super().__init__()
        self.text_input = TextInput(text_dims, embed_dims, text_dropout, text_kernel_size, text_norm_eps)
        self.position = SinePositionalEncoding(embed_dims // 2, position_temperature, normalize=True)
        self.layers: Any = self.build_layers(num_layers, embed_dims, num_heads, feedforward_dims, dropout)
        self.with_cp = with_cp
        self.update_image = update_image

    def build_layers(self, count: int, *sizes: Any) -> nn.ModuleList:
        return nn.ModuleList(EncoderLayer(*sizes) for _ in range(count))

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[ImageFeatures, TextFeatures]:
        """Fuse N images with B texts.

        Returns:
            The maps, with a row for each text if `update_image` is set, and the texts with (B, T, C) features.
        """
        masks = padding_masks(images)
        image, text = flatten_maps(images.maps), self.text_input(texts)
        position = flatten_maps(tuple(self.position(mask) for mask in masks)).expand_as(image)
        is_image = ~torch.cat([mask.flatten(1) for mask in masks], 1).expand(image.shape[0], -1)
        is_visible = torch.cat([images.per_text(is_image), texts.is_token], 1)[:, None, None]  # (B, 1, 1, S + T)
        if not self.update_image:
            placed = image + position
            for layer in self.layers:
                text = run_layer(layer.update_text, self.with_cp, text, image, placed, images, is_visible)
            return images, replace(texts, features=text)

        tokens = torch.cat([images.per_text(image), text], 1)
        position = torch.cat([images.per_text(position), torch.zeros_like(text)], 1)
        for layer in self.layers:
            tokens = run_layer(layer, self.with_cp, tokens, position, is_visible)
        size = image.shape[1]
        return encoded_images(tokens[:, :size], images), replace(texts, features=tokens[:, size:])


def encoded_images(tokens: Tensor, images: ImageFeatures) -> ImageFeatures:
    """(B, S, C) tokens as maps with a row for each text, laid out as `images` are."""
    is_padding = images.is_padding and tuple(images.per_text(mask) for mask in images.is_padding)
    return ImageFeatures(unflatten_maps(tokens, images.maps), is_padding)
