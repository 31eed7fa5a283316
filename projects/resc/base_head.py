"""What ReSC's head and its baseline share: the way from data samples to losses, and to predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmground.decoding import Prompt, Reading
from mmground.errors import GroundingError
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.extraction import batch_token_masks
from mmground.models.features import upload
from mmground.models.layers import is_mixed_precision
from mmground.models.samples import decode_instances, finish_instances, read_sample, sample_name
from mmground.models.settings import checked_settings
from resc.targets import prompt_targets


class OneBoxHead(nn.Module):
    """A head that gives one box for each phrase. A subclass gives `boxes`, `forward` and `text_losses`.

    `loss` and `predict` work under any detector, and are called as those of `DualQueryHead` are. Each given phrase is
    read from its own tokens; without phrases, the whole text is one. The maps span the samples' `batch_input_shape`.
    """

    boxes: Any

    def __init__(self, train_cfg: dict[str, Any] | None = None, test_cfg: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.train_cfg, self.test_cfg = checked_settings(self, train_cfg, test_cfg)

    @abstractmethod
    def text_losses(self, images: ImageFeatures, texts: TextFeatures, boxes: Tensor) -> dict[str, Tensor]:
        """Return each loss by name as a (B,) tensor, given each text's true box as (B, 4) xyxy fractions."""

    def loss(
        self, images: ImageFeatures, texts: TextFeatures, batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """Compute the training losses. A phrase is trained on the hull of its boxes.

        Args:
            images, texts: Features of the widths `embed_dims` and `text_dims`.
            batch_data_samples: One for each text, with `text`, `tokens_positive`, `img_shape` and `gt_instances`.

        Returns:
            The losses by name, each a mean over the phrases that have a box.
        """
        phrases, keys = _phrase_rows(texts, batch_data_samples)
        return self.prompt_loss(images, phrases, batch_data_samples, keys, input_shape(batch_data_samples))

    def prompt_loss(
        self,
        images: ImageFeatures,
        texts: TextFeatures,
        samples: Sequence[DetDataSample],
        prompts: Sequence[Sequence[str]],
        shape: tuple[int, int],
    ) -> dict[str, Tensor]:
        """`loss`, where `texts` has a row for each of a sample's `prompts`, and the maps span `shape` pixels."""
        device, counts = images.maps[0].device, torch.tensor(list(map(len, prompts)))
        image_of = torch.arange(len(samples)) if images.index is None else images.index.cpu()
        targets = prompt_targets(samples, prompts, image_of.tolist())
        owners = torch.repeat_interleave(counts)[targets.rows]
        one_to_one = image_of[owners].tolist() == list(range(len(images.maps[0])))
        images = replace(images, index=None if one_to_one else upload(image_of[owners], device))
        boxes = targets.boxes / torch.tensor(shape[::-1] * 2)
        losses = self.text_losses(images, texts[targets.rows], upload(boxes, device))
        is_finite = torch.stack(list(losses.values())).isfinite().all(0).cpu()
        if not is_finite.all() and not is_mixed_precision(images.maps[0]):
            name = sample_name(samples[int(owners[~is_finite][0])])
            raise GroundingError(f"{name}: the loss is not finite; try a lower learning rate")
        weights = upload(targets.weights, device)
        return {name: (values * weights).sum() for name, values in losses.items()}

    def predict(
        self,
        images: ImageFeatures,
        texts: TextFeatures,
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = True,
    ) -> list[InstanceData]:
        """Predict boxes for a detector that is no `GroundingDetector`.

        Args:
            images, texts: As in `loss`.
            batch_data_samples: They give `text` and `img_shape`, and perhaps `tokens_positive`.
            rescale: Give the boxes in the pixels of the original image.

        Returns:
            Each sample's `pred_instances`: a box for each phrase, best first.
        """
        phrases, keys = _phrase_rows(texts, batch_data_samples)
        counts, shape = list(map(len, keys)), input_shape(batch_data_samples)
        boxes, scores = (
            part.detach().cpu() for part in self.boxes.decode(self(images.repeat(counts), phrases).maps, 1)
        )
        results = []
        for sample, (start, stop) in zip(batch_data_samples, pairwise(accumulate(counts, initial=0)), strict=True):
            scale = (torch.tensor(shape[::-1]) / torch.tensor(sample.img_shape[1::-1])).repeat(2)
            outputs = {"boxes": boxes[start:stop] * scale, "scores": scores[start:stop]}
            prompts, offsets = [Prompt(sample.text, {})] * (stop - start), phrases.offsets[start:stop]
            instances = decode_instances(outputs, offsets, prompts, sample, Reading(finds_phrases=False))
            results.append(finish_instances(instances, sample, rescale).to(texts.features.device))
        return results


def input_shape(samples: Sequence[DetDataSample], least: Sequence[int] = (0, 0)) -> tuple[int, int]:
    """The height and width of the padded batch, which has at least those of `least`."""
    shapes = [least, *(sample.get(key, least) for sample in samples for key in ("img_shape", "batch_input_shape"))]
    return max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)


def _phrase_rows(texts: TextFeatures, samples: Sequence[DetDataSample]) -> tuple[TextFeatures, list[list[str]]]:
    """A row for each phrase, in which only its tokens count; and for each sample a key of each of its rows."""
    samples = list(map(read_sample, samples))
    masks = batch_token_masks(samples, texts)
    rows = texts[torch.repeat_interleave(torch.tensor(list(map(len, masks))))]
    is_word = rows.is_word & upload(np.concatenate(masks), rows.features.device)
    is_token = torch.where((is_word == rows.is_word).all(1, keepdim=True), rows.is_token, is_word)
    keys = [[f"{row.nonzero()} {sample.text}" for row in mask] for sample, mask in zip(samples, masks, strict=True)]
    return replace(rows, is_word=is_word, is_token=is_token), keys
