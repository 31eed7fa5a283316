"""A project's own modules, beside mmground's."""

from dataclasses import replace
from typing import Any

from mmdet.models.detectors import BaseDetector
from mmdet.models.utils import rename_loss_dict
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn

import dq_detr  # noqa: F401  (registers DualQueryHead and everything that mmground shares)
import resc  # noqa: F401  (registers ReSCHead)
from mmground.models import ImageFeatures, TextFeatures


@MODELS.register_module()
class PlainConvNet(nn.Sequential):
    """A backbone of three strided convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        for channels in (3, width, width):
            self.append(nn.Sequential(nn.Conv2d(channels, width, 3, 2, 1), nn.GroupNorm(4, width), nn.ReLU()))

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (super().forward(pixels),)


@MODELS.register_module()
class EncoderlessGrounder(BaseDetector):
    """`DualQueryHead` straight on top of the two encoders, which must have its width. For images of one size."""

    def __init__(
        self, backbone: dict[str, Any], text_encoder: dict[str, Any], head: dict[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.backbone = MODELS.build(backbone)
        self.text_encoder = MODELS.build(text_encoder)
        self.head = MODELS.build(head)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(batch_inputs)

    def encode(self, batch_inputs: Tensor, samples: list[DetDataSample]) -> tuple[ImageFeatures, TextFeatures]:
        tokens = self.text_encoder.tokenizer([sample.text for sample in samples])
        ids, is_token, is_word = (
            part.to(batch_inputs.device) for part in (tokens.ids, tokens.is_token, tokens.is_word)
        )
        texts = TextFeatures(self.text_encoder(ids, is_token), is_token, is_word, tokens.offsets)
        return ImageFeatures(self.extract_feat(batch_inputs)), texts

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        return self.head.loss(*self.encode(batch_inputs, batch_data_samples), batch_data_samples)

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> list[DetDataSample]:
        instances = self.head.predict(*self.encode(batch_inputs, batch_data_samples), batch_data_samples)
        return self.add_pred_to_datasample(batch_data_samples, instances)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> tuple[Tensor, ...]:
        return self.head(*self.encode(batch_inputs, batch_data_samples))


@MODELS.register_module()
class TwoHeadGrounder(EncoderlessGrounder):
    """Trains `ReSCHead` beside `DualQueryHead` on the same features. `predicts_with` names the head that is scored."""

    def __init__(self, resc_head: dict[str, Any], predicts_with: str = "head", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.text_projection = nn.Linear(self.text_encoder.out_channels, resc_head["text_dims"])
        self.resc_head = MODELS.build(resc_head)
        self.predicts_with = predicts_with

    def encode(self, batch_inputs: Tensor, samples: list[DetDataSample]) -> tuple[ImageFeatures, TextFeatures]:
        images, texts = super().encode(batch_inputs, samples)
        return images, replace(texts, features=self.text_projection(texts.features))

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        inputs = (*self.encode(batch_inputs, batch_data_samples), batch_data_samples)
        return self.head.loss(*inputs) | rename_loss_dict("resc_", self.resc_head.loss(*inputs))

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> list[DetDataSample]:
        inputs = (*self.encode(batch_inputs, batch_data_samples), batch_data_samples)
        return self.add_pred_to_datasample(batch_data_samples, getattr(self, self.predicts_with).predict(*inputs))
