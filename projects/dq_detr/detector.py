"""DQ-DETR (Liu et al., AAAI 2023)."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dq_detr.detection import caption_sample, detect_instances, split_classes
from dq_detr.warm_start import load_detr, load_mdetr
from mmground.errors import GroundingError
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.extraction import extract_instances, extraction_outputs
from mmground.spans import Span


@MODELS.register_module()
class DQDETR(GroundingDetector):
    """Phrase extraction and grounding with dual queries.

    Args:
        encoder: Joins image and text: a `JointEncoder` or a `MultiScaleEncoder`. Its `text_dims` is filled in.
        warm_start: What `init_weights` loads the fitting parts of: a transformers DETR, or a converted MDETR's .pth.
        trained_parts: The paths of the only modules that may train.
        test_cfg: `split_lists=True` asks each item of a text such as "cat . red cup" by itself.
            `mode="detection"` takes the given phrases as class names, and keeps `max_per_img` (100) boxes.
        kwargs: As in `GroundingDetector`; `bbox_head` is a `DualQueryHead`.
    """

    def __init__(
        self,
        encoder: dict[str, Any],
        warm_start: str | None = None,
        trained_parts: Sequence[str] = ("",),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build({"text_dims": self.language_model.out_channels, **encoder})
        self.warm_start = warm_start
        kept = {parameter for name in trained_parts for parameter in self.get_submodule(name).parameters()}
        for parameter in set(self.parameters()) - kept:
            parameter.requires_grad_(False)
        if self.test_cfg.get("mode", "grounding") not in ("grounding", "detection"):
            raise GroundingError(f"DQDETR: test_cfg.mode is 'grounding' or 'detection', not {self.test_cfg['mode']!r}")

    @property
    def detects(self) -> bool:
        """Whether captions are lists of class names."""
        return self.test_cfg.get("mode") == "detection"

    def init_weights(self) -> None:
        is_fresh = not self.is_init
        super().init_weights()
        if self.warm_start and is_fresh:
            (load_mdetr if self.warm_start.endswith(".pth") else load_detr)(self, self.warm_start)

    def queries(self, sample: DetDataSample) -> list[str]:
        if self.detects:
            return [caption.text for caption in split_classes(sample, self.tokenizer)]
        return [sample.text]

    def items_of(self, sample: DetDataSample) -> list[Span]:
        return [] if self.detects else super().items_of(sample)

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """The boxes and phrase probabilities of `DualQueryHead.forward`."""
        return self.bbox_head(*self.encoder(images, texts))

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        texts, counts = self.encode_lessons(batch_data_samples)
        images = self.encode_images(batch_inputs, batch_data_samples)
        rows = [row for sample in batch_data_samples for row in self.training_rows(sample)]  # with mirrored boxes
        return self.bbox_head.loss(*self.encoder(images.repeat(counts), texts), rows)

    def training_rows(self, sample: DetDataSample) -> list[DetDataSample]:
        if not self.detects or sample.get("class_prompts"):
            return super().training_rows(sample)
        return [caption_sample(sample, caption) for caption in split_classes(sample, self.tokenizer)]

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        return extraction_outputs(outputs[0], outputs[1], texts.is_word, self.bbox_head.mask_ratio)

    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        boxes, probabilities = outputs
        if not self.detects:
            return extract_instances(boxes[0], probabilities[0], texts.offsets[0], sample, self.bbox_head.mask_ratio)
        sample.set_metainfo({"uses_given_phrases": True})
        captions = split_classes(sample, self.tokenizer)
        limit = self.test_cfg.get("max_per_img", 100)
        return detect_instances(boxes, probabilities, texts.offsets, captions, sample, limit)
