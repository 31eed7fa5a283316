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
from mmground.models.matching import Matches, losses_by_layer
from mmground.models.samples import decode_instances, finish_instances, read_sample
from mmground.models.targets import Targets, build_targets
from mmground.spans import given_phrases


@MODELS.register_module()
class DualQueryHead(DualQueryDecoder):
    """DQ-DETR's decoder with its matching and losses.

    It works under any detector that can give it `ImageFeatures` and `TextFeatures` of width `embed_dims`. A subclass
    that predicts more for each query gives `query_outputs` and `query_losses`, as `RefMaskHead` does.

    Args:
        matcher: A registered task util; `DualQueryMatcher` by default.
        criterion: A registered model; `DualQueryCriterion` by default.
        loss_bbox, loss_iou: Losses of mmdet, such as `dict(type="CIoULoss")`, for the criterion's L1 and GIoU losses.
        args, kwargs: As in `DualQueryDecoder`.

    Attributes:
        query_output_names: Of `query_outputs`, in `pred_instances`. Each starts with "query_".
    """

    query_output_names: tuple[str, ...] = ()

    def __init__(
        self,
        *args: Any,
        matcher: dict[str, Any] | None = None,
        criterion: dict[str, Any] | None = None,
        loss_bbox: dict[str, Any] | None = None,
        loss_iou: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.matcher = TASK_UTILS.build({"type": Matcher, **(matcher or {})})
        box_losses = {name: loss for name, loss in (("loss_bbox", loss_bbox), ("loss_iou", loss_iou)) if loss}
        self.criterion = MODELS.build({"type": Criterion, **(criterion or {}), **box_losses})

    def query_outputs(self, features: Tensor, memory: Memory) -> tuple[Tensor, ...]:
        """Further (B, Q, ...) outputs, from the last layer's (B, members, Q, C) features. Member 0 finds the box."""
        return ()

    def query_losses(self, features: Tensor, memory: Memory, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        """Further losses as sums over the batch, from (L, B, members, Q, C) features and their matches."""
        return {}

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """(B, Q, 4) cx, cy, w, h fractions; (B, Q, T + 1) probabilities, no-phrase last; and `query_outputs`."""
        memory = Memory.build(images, texts)
        boxes, phrases, features = self.run_decoder(self.start_queries(memory)[0], memory, every_layer=False)
        return boxes[-1], phrases[-1].exp(), *self.query_outputs(features[-1], memory)

    def named_outputs(self, outputs: Sequence[Tensor], is_word: Tensor) -> dict[str, Tensor]:
        """The outputs of `forward`, as `GroundingDetector.named_outputs` gives them."""
        further = dict(zip(self.query_output_names, outputs[2:], strict=True))
        return extraction_outputs(outputs[0], outputs[1], is_word, self.mask_ratio) | further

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
        targets = build_targets(list(map(read_sample, batch_data_samples)), texts)
        return self.decoder_losses(Memory.build(images, texts), targets)

    def decoder_losses(self, memory: Memory, targets: Targets) -> dict[str, Tensor]:
        """Run the decoder with the denoising queries, match the other queries, and return the losses by name."""
        queries, reading = self.start_queries(memory)
        if self.denoising is not None:
            queries = self.denoising(queries, targets)
        boxes, phrases, features = map(torch.stack, self.run_decoder(queries, memory))

        count = self.num_queries
        matches, sums = self.match(boxes[:, :, :count], phrases[:, :, :count], targets)
        if self.denoising is not None:
            groups = self.denoising.num_groups
            sources = denoising_matches(targets, groups, len(boxes))
            with torch.autocast(boxes.device.type, enabled=False):
                noised = self.criterion(boxes[:, :, count:], phrases[:, :, count:], targets, sources, False)
            sums |= {f"dn_{name}": value / groups for name, value in noised.items()}
        further = self.query_losses(features[..., :count, :], memory, targets, matches)
        further = {name: value / targets.count for name, value in further.items()}
        return losses_by_layer(sums, targets.count) | further | self.start.loss(memory, reading, targets)

    def match(self, boxes: Tensor, phrases: Tensor, targets: Targets) -> tuple[Matches, dict[str, Tensor]]:
        """The matches of (L, B, Q, 4) boxes with their phrases, and the criterion's (L,) sums, in full precision."""
        may_overflow = is_mixed_precision(boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            matches = self.matcher(boxes.detach(), phrases.detach(), targets, may_overflow)
            return matches, self.criterion(boxes, phrases, targets, matches)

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
        on_host = [output.detach().cpu().float() for output in self(images, texts)]
        named, results = self.named_outputs(on_host, texts.is_word.cpu()), []
        for row, sample in enumerate(map(read_sample, batch_data_samples)):
            outputs = {name: value[row, None] for name, value in named.items()}
            prompt = Prompt(sample.text, dict(enumerate(given_phrases(sample))))
            instances = decode_instances(outputs, texts.offsets[row, None], [prompt], sample, Reading())
            results.append(finish_instances(instances, sample, rescale).to(texts.features.device))
        return results
