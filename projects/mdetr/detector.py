"""MDETR (Kamath et al., ICCV 2021)."""

from typing import Any

import torch
from mmdet.models.layers import DetrTransformerDecoder
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn import functional as F

from mdetr.losses import MDETRCriterion, of_tokens
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.extraction import extraction_outputs
from mmground.models.features import flatten_maps, padding_masks
from mmground.models.joint_encoder import encoded_images
from mmground.models.layers import is_mixed_precision, mlp
from mmground.models.matching import PhraseBoxMatcher, losses_by_layer
from mmground.models.targets import build_targets


@MODELS.register_module()
class MDETR(GroundingDetector):
    """DETR's decoder over the image and the text. A query's class k is token k, and its last class is no object.

    Args:
        encoder: A `JointEncoder`. Its `text_dims` is filled in.
        mask_ratio: A token is in a query's phrase when it has this share of the likeliest token's probability.
        contrastive_dims: The width of the contrastive alignment, 64 in the paper. None leaves that loss out.
        matcher, criterion: Arguments of `PhraseBoxMatcher` and `MDETRCriterion`.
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
        dropout: float = 0.1,
        contrastive_dims: int | None = None,
        matcher: dict[str, Any] | None = None,
        criterion: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build({"text_dims": self.language_model.out_channels, **encoder})
        attention = dict(
            embed_dims=embed_dims, num_heads=num_heads, attn_drop=dropout, proj_drop=dropout, batch_first=True
        )
        ffn = dict(embed_dims=embed_dims, feedforward_channels=feedforward_dims, ffn_drop=dropout)
        layer = dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn)
        self.decoder = DetrTransformerDecoder(num_layers, layer)
        for weight in self.decoder.parameters():
            if weight.dim() > 1:
                nn.init.xavier_uniform_(weight)
        self.query_position = nn.Parameter(torch.randn(num_queries, embed_dims))
        self.classes = nn.Linear(embed_dims, self.tokenizer.max_tokens + 1)
        self.box = mlp(embed_dims, embed_dims, embed_dims, 4)
        self.query_proj, self.token_proj = (
            nn.Linear(embed_dims, contrastive_dims) if contrastive_dims else None for _ in range(2)
        )
        self.mask_ratio = mask_ratio
        self.matcher = PhraseBoxMatcher(**{"sum_tokens": True, **(matcher or {})})
        self.criterion = MDETRCriterion(**(criterion or {}))

    @property
    def max_boxes(self) -> int | None:
        return None if self.matcher.drop_extra_boxes else len(self.query_position)

    def run_transformer(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """The (L, B, Q, C) queries after each decoder layer, and the encoder's (B, T, C) text tokens."""
        images, texts = self.encoder(images, texts)
        images = encoded_images(images.per_text(flatten_maps(images.maps)), images)  # with a row for each text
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
        )
        return output, texts.features

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h, and (B, Q, 256) logits."""
        output = self.run_transformer(images, texts)[0][-1]
        return self.box(output).sigmoid(), self.classes(output)

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        probabilities = of_tokens(outputs[1].softmax(-1), texts.is_token.shape[1])
        return extraction_outputs(outputs[0], probabilities, texts.is_word, self.mask_ratio)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        batch = self.tokenize(batch_data_samples)
        texts, counts = self.encode_texts(batch)
        images = self.encode_images(batch_inputs, batch_data_samples)
        targets = build_targets(batch.prompt_samples(), texts)
        queries, tokens = self.run_transformer(images.repeat(counts), texts)
        boxes, logits = self.box(queries).float().sigmoid(), self.classes(queries).float()
        vectors = None
        if self.query_proj is not None and self.token_proj is not None:
            vectors = (
                F.normalize(self.query_proj(queries).float(), dim=-1),
                F.normalize(self.token_proj(tokens).float(), dim=-1),
            )

        may_overflow = is_mixed_precision(boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            log_probabilities = of_tokens(logits.log_softmax(-1), tokens.shape[1])
            matches = self.matcher(boxes, log_probabilities, targets, may_overflow)
            return losses_by_layer(self.criterion(boxes, log_probabilities, vectors, targets, matches), targets.count)
