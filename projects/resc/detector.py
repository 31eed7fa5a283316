"""The ReSC detector."""

from typing import Any, ClassVar

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from pydantic import PositiveInt
from torch import Tensor

from mmground.decoding import Reading
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures
from mmground.models.samples import read_sample
from resc.base_head import input_shape
from resc.pretrained import load_pretrained


@MODELS.register_module()
class ReSC(GroundingDetector):
    """One-stage grounding by recursive sub-query construction (Yang et al., ECCV 2020).

    Each given phrase of a sample is a prompt of its own; without phrases, the whole text is. A prompt gets one box,
    and is trained on the hull of its boxes.

    `test_cfg` may hold `split_lists` (True), `boxes_per_query` (1) and `with_rounds`. The last adds to `pred_instances`
    `word_attention` (N, rounds, T), `token_offsets` (N, T, 2) into the prompt in `label_names`, and `heat_maps`
    (N, rounds, H, W).
    """

    init_cfg: Any
    chooses_one = True
    test_settings: ClassVar[dict[str, Any]] = {"split_lists": bool, "boxes_per_query": PositiveInt, "with_rounds": bool}

    @property
    def reading(self) -> Reading:
        splits = self.test_cfg.get("split_lists", True) and not self.training  # in training a text has one box
        return Reading(finds_phrases=False, splits_lists=splits)

    def keep_rounds(self) -> None:
        self.test_cfg = ConfigDict(self.test_cfg, with_rounds=True)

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
        samples = list(map(read_sample, batch_data_samples))
        images = self.encode_images(batch_inputs, samples)  # before the targets: it may mirror the boxes
        batch = self.tokenize(samples)
        prompts = list(map(self.prompt_texts, samples, batch.prompts))
        shape = input_shape(samples, batch_inputs.shape[-2:])  # with stored features, the pixels are absent
        return self.bbox_head.prompt_loss(images, self.encode_texts(batch)[0], samples, prompts, shape)

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        levels = self.bbox_head.num_levels
        boxes, scores = self.bbox_head.boxes.decode(outputs[:levels], self.test_cfg.get("boxes_per_query", 1))
        maps = {f"head_map_{level}": outputs[level] for level in range(levels)}
        rounds = dict(zip(("word_attention", "heat_maps"), outputs[levels:], strict=False))
        return {"boxes": boxes, "scores": scores, **rounds, **maps}
