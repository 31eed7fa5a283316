"""MDETR (Kamath et al., ICCV 2021)."""

from typing import Any

import torch
from mmdet.models.layers import DetrTransformerDecoder
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.extraction import extraction_outputs
from mmground.models.features import flatten_maps, padding_masks
from mmground.models.layers import mlp


@MODELS.register_module()
class MDETR(GroundingDetector):
    """DETR's decoder over the image and the text. A query's class k is token k, and its last class is no object.

    Args:
        encoder: A `JointEncoder`. Its `text_dims` is filled in.
        mask_ratio: A token is in a query's phrase when it has this share of the likeliest token's probability.
        kwargs: As in `GroundingDetector`.
    """

    def __init__(
        self,
        encoder: dict[str, Any],
        embed_dims: int = 256,
        num_queries: int = 100,
        num_layers: int = 6,
        num_heads: int = 8,
        feedforward_dims: int = 2048,
        mask_ratio: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build({"text_dims": self.language_model.out_channels, **encoder})
        attention = dict(embed_dims=embed_dims, num_heads=num_heads, batch_first=True)
        ffn = dict(embed_dims=embed_dims, feedforward_channels=feedforward_dims)
        layer = dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn)
        self.decoder = DetrTransformerDecoder(num_layers, layer, return_intermediate=False)
        self.query_position = nn.Parameter(torch.randn(num_queries, embed_dims))
        self.classes = nn.Linear(embed_dims, self.tokenizer.max_tokens + 1)
        self.box = mlp(embed_dims, embed_dims, embed_dims, 4)
        self.mask_ratio = mask_ratio

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h, and (B, Q, 256) logits."""
        images, texts = self.encoder(images, texts)
        image, (mask,) = flatten_maps(images.maps), padding_masks(images)
        position = flatten_maps((self.encoder.position(mask),)).expand_as(image)
        memory = torch.cat([image, texts.features], 1)
        queries = self.query_position.expand(memory.shape[0], -1, -1)
        output = self.decoder(
            query=torch.zeros_like(queries),
            key=memory,
            value=memory,
            query_pos=queries,
            key_pos=torch.cat([position, torch.zeros_like(texts.features)], 1),
            key_padding_mask=torch.cat([mask.flatten(1).expand(memory.shape[0], -1), ~texts.is_token], 1),
        )[0]
        return self.box(output).sigmoid(), self.classes(output)

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        return extraction_outputs(outputs[0], _of_tokens(outputs[1], texts), texts.is_word, self.mask_ratio)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        raise GroundingError(
            "MDETR is for inference and testing; to train on, start a DQDETR from it with `warm_start`"
        )


def _of_tokens(logits: Tensor, texts: TextFeatures) -> Tensor:
    """(B, Q, T + 1): the probabilities of the classes that are tokens of these texts, then that of no object."""
    probabilities = logits.softmax(-1)
    return torch.cat([probabilities[..., : texts.is_token.shape[1]], probabilities[..., -1:]], -1)
