"""DQ-DETR (Liu et al., AAAI 2023)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from pydantic import PositiveInt
from torch import Tensor

from dq_detr.queries import LearnedQueries
from dq_detr.warm_start import load_detr, load_mdetr
from mmground.decoding import Reading
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.detector import FineTuning


@MODELS.register_module()
class DQDETR(GroundingDetector):
    """Phrase extraction and grounding with dual queries.

    Args:
        encoder: Joins image and text: a `JointEncoder` or a `MultiScaleEncoder`. Its `text_dims` is filled in.
        warm_start: What `init_weights` loads the fitting parts of: a transformers DETR, or a converted MDETR's .pth.
        test_cfg: `mode="detection"` takes the given phrases as class names.
            `max_per_img` is the most boxes that a sample keeps: 100 in that mode, and otherwise all.
        kwargs: As in `GroundingDetector`; `bbox_head` is a `DualQueryHead`.
    """

    test_settings: ClassVar[dict[str, Any]] = {
        **GroundingDetector.test_settings,
        "mode": Literal["grounding", "detection"],
        "max_per_img": PositiveInt,
    }

    def __init__(self, encoder: dict[str, Any], warm_start: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build({"text_dims": self.language_model.out_channels, **encoder})
        self.warm_start = warm_start

    @property
    def reading(self) -> Reading:
        if self.test_cfg.get("mode") == "detection":
            return Reading(class_score="sum", phrases_are_classes=True)
        return replace(super().reading, max_boxes=self.test_cfg.get("max_per_img"))

    @property
    def max_boxes(self) -> int | None:
        return None if self.bbox_head.matcher.drop_extra_boxes else self.bbox_head.num_queries

    def fine_tuning(self, classes: Sequence[str], most_boxes: int) -> FineTuning:
        """Enough queries for the data. Learned ones then start anew."""
        if (wanted := max(math.ceil(1.3 * min(most_boxes, 200)), most_boxes)) <= self.bbox_head.num_queries:
            return FineTuning()
        are_learned = isinstance(self.bbox_head.start, LearnedQueries)
        new_weights = ["bbox_head.start.", "bbox_head.own_anchor_logits"] if are_learned else []
        return FineTuning({"model.bbox_head.num_queries": wanted}, new_weights)

    def init_weights(self) -> None:
        is_fresh = not self.is_init
        super().init_weights()
        if self.warm_start and is_fresh:
            (load_mdetr if self.warm_start.endswith(".pth") else load_detr)(self, self.warm_start)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The boxes, phrase probabilities and further outputs of `DualQueryHead.forward`."""
        return self.bbox_head(*self.encoder(images, texts))

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        batch = self.tokenize(batch_data_samples)
        texts, counts = self.encode_texts(batch)
        images = self.encode_images(batch_inputs, batch_data_samples).repeat(counts)
        return self.bbox_head.loss(*self.encoder(images, texts), batch.prompt_samples())

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        return self.bbox_head.named_outputs(outputs, texts.is_word)

    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        instances = super().decode(outputs, texts, sample)
        return instances[: self.test_cfg.get("max_per_img", 100)] if self.reading.phrases_are_classes else instances
