"""The baseline that ReSC improves on: One-Stage-BERT (Yang et al., 2019)."""

from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch import Tensor, nn
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from resc.base_head import OneBoxHead
from resc.fusion import ConcatConvFusion
from resc.head import HeadOutput, cell_logits
from resc.layers import conv_block


@MODELS.register_module()
class OneStageHead(OneBoxHead):
    """The head of the One-Stage-BERT baseline: one vector for the whole text, concatenated to every cell.

    It takes `ReSCHead`'s place, and is called as that is.

    Args:
        boxes, embed_dims, text_dims: As in `ReSCHead`.
        num_levels: How many maps the neck gives: 3 in One-Stage-BERT, 1 in the starred version.
        pooling: "cls" takes the first token's feature; "mean", of the starred version, averages the words.
    """

    def __init__(
        self,
        boxes: dict[str, Any],
        embed_dims: int = 512,
        text_dims: int = 768,
        num_levels: int = 3,
        pooling: str = "cls",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.boxes = TASK_UTILS.build({"type": "AnchorBoxes", **boxes})
        if pooling not in ("cls", "mean"):
            raise GroundingError(f"OneStageHead: pooling is 'cls' or 'mean', not {pooling!r}")
        if self.boxes.num_slots % num_levels:
            raise GroundingError(f"OneStageHead: {num_levels} maps cannot share {self.boxes.num_slots} anchors evenly")
        self.num_levels = num_levels
        self.pooling = pooling
        self.text_mapping = nn.Sequential(
            nn.Linear(text_dims, embed_dims),
            nn.BatchNorm1d(embed_dims),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(embed_dims, embed_dims),
            nn.BatchNorm1d(embed_dims),
            nn.ReLU(),
        )
        self.fusions: Any = nn.ModuleList(ConcatConvFusion(embed_dims, residual=False) for _ in range(num_levels))
        self.outputs = nn.ModuleList(
            nn.Sequential(
                conv_block(embed_dims, embed_dims, 3),
                conv_block(embed_dims, embed_dims),
                conv_block(embed_dims, embed_dims // 2),
                nn.Conv2d(embed_dims // 2, 5 * self.boxes.num_slots // num_levels, 1),
            )
            for _ in range(num_levels)
        )

    def forward(self, images: ImageFeatures, texts: TextFeatures, with_rounds: bool = False) -> HeadOutput:
        is_read = texts.is_word if self.pooling == "mean" else texts.is_token.long().cumsum(-1) == 1
        weights = F.normalize((is_read & texts.is_token).to(texts.features.dtype), p=1, dim=-1)[:, None]
        pooled = (weights @ texts.features)[:, 0]
        if self.training and len(pooled) == 1:  # batch norm refuses a single row
            sentence = self.text_mapping(torch.cat([pooled, pooled]))[:1]
        else:
            sentence = self.text_mapping(pooled)
        sentence = F.normalize(sentence, dim=-1, eps=1e-6)[:, None, None]
        maps = []
        for level, fusion, output in zip(images.maps, self.fusions, self.outputs, strict=True):
            maps.append(output(fusion(level, images.per_text(fusion.prepare(level)), sentence)))
        return HeadOutput(maps, weights, [cell_logits(maps[0])] if with_rounds else [])

    def text_losses(self, images: ImageFeatures, texts: TextFeatures, boxes: Tensor) -> dict[str, Tensor]:
        losses = self.boxes.loss(self(images, texts).maps, boxes)
        return {"loss_conf": losses.confidence, "loss_bbox": losses.box}
