"""The dual-query head: the decoder with its matching and its losses."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dq_detr.decoder import DualQueryDecoder
from dq_detr.losses import Criterion
from dq_detr.matcher import Matcher, denoising_matches
from dq_detr.memory import Memory
from mmground.decoding import Prompt, Reading
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.extraction import extraction_outputs
from mmground.models.layers import is_mixed_precision
from mmground.models.matching import losses_by_layer
from mmground.models.samples import decode_instances, restore_boxes
from mmground.models.targets import build_targets
from mmground.spans import given_phrases


@MODELS.register_module()
class DualQueryHead(DualQueryDecoder):
    """DQ-DETR's decoder with its matching and losses.

    It works under any detector that can give it `ImageFeatures` and `TextFeatures` of width `embed_dims`.

    Args:
        matcher: A registered task util; `DualQueryMatcher` by default.
        criterion: A registered model; `DualQueryCriterion` by default.
        args, kwargs: As in `DualQueryDecoder`.
    """

    def __init__(
        self, *args: Any, matcher: dict[str, Any] | None = None, criterion: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.matcher = TASK_UTILS.build({"type": Matcher, **(matcher or {})})
        self.criterion = MODELS.build({"type": Criterion, **(criterion or {})})

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) boxes as fractions cx, cy, w, h, and (B, Q, T + 1) probabilities whose last is no-phrase."""
        memory = Memory.build(images, texts)
        boxes, log_probabilities = self.run_decoder(self.start_queries(memory)[0], memory, every_layer=False)
        return boxes[-1], log_probabilities[-1].exp()

    def loss(
        self, images: ImageFeatures, texts: TextFeatures, batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """Compute the training losses.

        Args:
            images, texts: Features of width `embed_dims`.
            batch_data_samples: One for each text, with `text`, `tokens_positive`, `img_shape` and `gt_instances`.

        Returns:
            The losses of every decoder layer, by name.
        """
        memory, targets = Memory.build(images, texts), build_targets(batch_data_samples, texts)
        queries, reading = self.start_queries(memory)
        if self.denoising is not None:
            queries = self.denoising(queries, targets)
        boxes, phrases = (torch.stack(layers) for layers in self.run_decoder(queries, memory))

        count = self.num_queries
        may_overflow = is_mixed_precision(boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            ordinary = boxes[:, :, :count], phrases[:, :, :count]
            sums = self.criterion(*ordinary, targets, self.matcher(*ordinary, targets, may_overflow))
            if self.denoising is not None:
                groups = self.denoising.num_groups
                matches = denoising_matches(targets, groups, len(boxes))
                noised = self.criterion(boxes[:, :, count:], phrases[:, :, count:], targets, matches, False)
                sums |= {f"dn_{name}": value / groups for name, value in noised.items()}
        return losses_by_layer(sums, targets.count) | self.start.loss(memory, reading, targets)

    def predict(
        self,
        images: ImageFeatures,
        texts: TextFeatures,
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = True,
    ) -> list[InstanceData]:
        """Predict boxes for a detector that is no `GroundingDetector`. Each sample's whole text is one row.

        Args:
            images, texts: Features of width `embed_dims`.
            batch_data_samples: They give `text` and `img_shape`, and perhaps `tokens_positive`.
            rescale: Give the boxes in the pixels of the original image.

        Returns:
            Each sample's `pred_instances`: every query, best first.
        """
        boxes, probabilities = (output.detach().cpu().float() for output in self(images, texts))
        named, results = extraction_outputs(boxes, probabilities, texts.is_word.cpu(), self.mask_ratio), []
        for row, sample in enumerate(batch_data_samples):
            outputs = {name: value[row, None] for name, value in named.items()}
            prompt = Prompt(sample.text, dict(enumerate(given_phrases(sample))))
            instances = decode_instances(outputs, texts.offsets[row, None], [prompt], sample, Reading())
            if rescale:
                instances.bboxes = restore_boxes(instances.bboxes, sample)
            results.append(instances.to(texts.features.device))
        return results
