"""The ReSC detector."""

from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor

from mmground.decoding import Reading
from mmground.errors import GroundingError
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.features import upload
from mmground.models.layers import is_mixed_precision
from mmground.models.samples import sample_name
from resc.pretrained import load_pretrained
from resc.targets import prompt_targets


@MODELS.register_module()
class ReSC(GroundingDetector):
    """One-stage grounding by recursive sub-query construction (Yang et al., ECCV 2020).

    Each given phrase of a sample is a prompt of its own; without phrases, the whole text is. A prompt gets one box,
    and is trained on the hull of its boxes.

    `test_cfg` may hold `boxes_per_query` (1), and `with_rounds`, which adds to `pred_instances` `word_attention`
    (N, rounds, T), `token_offsets` (N, T, 2) into the prompt in `label_names`, and `heat_maps` (N, rounds, H, W).
    """

    init_cfg: Any
    chooses_one = True

    @property
    def reading(self) -> Reading:
        return Reading(finds_phrases=False, splits_lists=not self.training)  # in training a text has one box

    def keep_rounds(self) -> None:
        self.test_cfg = {**self.test_cfg, "with_rounds": True}

    def init_weights(self) -> None:
        """As in mmengine, but an `init_cfg` of type "Pretrained" is read safely and must fit; see `load_pretrained`."""
        start = self.init_cfg
        if self._is_init or not (isinstance(start, dict) and start.get("type") == "Pretrained"):
            super().init_weights()
            return
        self.init_cfg = None
        super().init_weights()
        load_pretrained(self, str(start["checkpoint"]))

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The (B, 5A, H, W) map of each level, the (B, rounds, T) word attention and, if asked for, the heat maps."""
        output = self.bbox_head(images, texts, with_rounds=self.test_cfg.get("with_rounds", False))
        if not output.round_logits:
            return (*output.maps, output.word_attention)
        logits = torch.stack(output.round_logits, 1)
        return (*output.maps, output.word_attention, logits.flatten(2).softmax(-1).reshape(logits.shape))

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        samples = batch_data_samples
        images = self.encode_images(batch_inputs, samples)  # before the targets: it may mirror the boxes
        batch = self.tokenize(samples)
        texts, counts = self.encode_texts(batch)
        device = images.maps[0].device
        image_of = torch.arange(len(samples)) if images.index is None else images.index.cpu()
        targets = prompt_targets(samples, list(map(self.prompt_texts, samples, batch.prompts)), image_of.tolist())
        index = image_of.repeat_interleave(torch.tensor(counts))[targets.rows]
        one_to_one = index.tolist() == list(range(len(images.maps[0])))
        images = replace(images, index=None if one_to_one else upload(index, device))
        # The maps span the padded batch. With stored features the pixels are absent, and the samples give its size.
        shapes = [batch_inputs.shape[-2:], *(sample.get("img_shape", (0, 0)) for sample in samples)]
        height, width = (max(shape[axis] for shape in shapes) for axis in (0, 1))
        boxes = targets.boxes / torch.tensor([width, height, width, height])
        losses = self.bbox_head.loss(images, texts[targets.rows], upload(boxes, device))
        is_finite = torch.stack(list(losses.values())).isfinite().all(0).cpu()
        if not is_finite.all() and not is_mixed_precision(batch_inputs):
            owner = torch.repeat_interleave(torch.tensor(counts))[targets.rows[~is_finite][0]]
            raise GroundingError(
                f"{sample_name(samples[int(owner)])}: the loss is not finite; try a lower learning rate"
            )
        weights = upload(targets.weights, device)
        return {name: (values * weights).sum() for name, values in losses.items()}

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        levels = self.bbox_head.num_levels
        boxes, scores = self.bbox_head.boxes.decode(outputs[:levels], self.test_cfg.get("boxes_per_query", 1))
        maps = {f"head_map_{level}": outputs[level] for level in range(levels)}
        rounds = dict(zip(("word_attention", "heat_maps"), outputs[levels:], strict=False))
        return {"boxes": boxes, "scores": scores, **rounds, **maps}
