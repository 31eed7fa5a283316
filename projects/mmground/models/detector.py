"""The base of every detector that reads a caption."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.features import ImageFeatures, TextFeatures, Tokens
from mmground.models.samples import restore_boxes, sample_name
from mmground.models.stored import stored_images, stored_texts


class Stages(Protocol):
    """The three tensor computations of a detector.

    A detector is its own `Stages`. An inferencer or a test loop may pass others that cache, fold or compile.
    """

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """Maps of a normalised (N, 3, H, W) batch: everything that does not depend on the text."""

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        """(B, T, C) features of tokenised texts."""

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The raw outputs, each with a row for each text."""


class GroundingDetector(BaseDetector):
    """Image encoder, text encoder and a head that joins them.

    A subclass gives `ground`, `decode` and `loss`, and may ask several texts of one sample through `queries`.

    Args:
        backbone, neck: Give the image's feature maps. The feature cache stores the backbone's output.
        language_model: An `HFTextEncoder`.
        bbox_head: The head.
        feature_augment: Changes the backbone's maps in training; see `MirrorFeatures`.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        language_model: dict[str, Any],
        bbox_head: dict[str, Any],
        neck: dict[str, Any] | None = None,
        feature_augment: dict[str, Any] | None = None,
        train_cfg: dict[str, Any] | None = None,
        test_cfg: dict[str, Any] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        self.backbone = MODELS.build(backbone)
        self.neck = MODELS.build(neck) if neck else None
        self.language_model = MODELS.build(language_model)
        self.bbox_head = MODELS.build(bbox_head)
        self.feature_augment = MODELS.build(feature_augment) if feature_augment else None
        self.train_cfg = train_cfg or {}
        self.test_cfg = test_cfg or {}

    def queries(self, sample: DetDataSample) -> list[str]:
        """The texts that the network is asked for one sample, each in a row of its own."""
        return [sample.text]

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self._apply_neck(self.backbone(batch_inputs))

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        device = next(self.language_model.parameters()).device
        return self.language_model(tokens.ids.to(device), tokens.is_token.to(device))

    @abstractmethod
    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The raw outputs, each with a row for each text. Tensor operations only, so that it can be exported."""

    @abstractmethod
    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        """One sample's `pred_instances`, in the network's input pixels, from the rows of its queries on the host."""

    def encode_texts(
        self, samples: Sequence[DetDataSample], stages: Stages | None = None
    ) -> tuple[TextFeatures | None, list[int]]:
        """The features of all queries, or None when there is none, and how many each sample has."""
        queries = [self.queries(sample) for sample in samples]
        counts = [len(texts) for texts in queries]
        names = {text: sample_name(s) for s, texts in zip(samples, queries, strict=True) for text in texts}
        if not names:
            return None, counts
        tokens = self.language_model.tokenizer(list(names), list(names.values()))
        features = stored_texts(samples, list(names), tokens, (stages or self).encode_tokens)
        device = features.device
        distinct = TextFeatures(features, tokens.is_token.to(device), tokens.is_word.to(device), tokens.offsets)
        if len(names) == sum(counts):
            return distinct, counts
        row_of = {text: row for row, text in enumerate(names)}
        return distinct[torch.tensor([row_of[text] for texts in queries for text in texts])], counts

    def encode_images(
        self, batch_inputs: Tensor, samples: Sequence[DetDataSample], stages: Stages | None = None
    ) -> ImageFeatures:
        """The maps of a batch, from stored features where the pipeline gave them.

        Outside training, neighbours in the batch with the same pixels are encoded once. In training,
        `feature_augment` may move the samples' boxes.
        """
        images = stored_images(samples)
        if images is None and self.training:
            images = _with_padding(self.backbone(batch_inputs), batch_inputs, samples)
        elif images is None:
            rows, index = _distinct_neighbours(batch_inputs, samples)
            pixels = batch_inputs if index is None else batch_inputs[rows]
            maps = (stages or self).extract_feat(pixels)
            return replace(_with_padding(maps, pixels, [samples[row] for row in rows]), index=index)
        if self.training and self.feature_augment is not None:
            images = self.feature_augment(images, samples)
        maps = self._apply_neck(images.maps)
        is_padding = images.is_padding and tuple(_resize_mask(images.is_padding[0], level) for level in maps)
        return ImageFeatures(maps, is_padding, images.index)

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: list[DetDataSample],
        rescale: bool = True,
        stages: Stages | None = None,
    ) -> list[DetDataSample]:
        """Fill each sample's `pred_instances`. Images of one size run together, so padding never changes a result."""
        rows_by_size = defaultdict(list)
        for row, sample in enumerate(batch_data_samples):
            rows_by_size[tuple(sample.img_shape[:2])].append(row)
        for (height, width), rows in rows_by_size.items():
            samples = [batch_data_samples[row] for row in rows]
            pixels = batch_inputs if len(rows_by_size) == 1 else batch_inputs[rows]
            images = self.encode_images(pixels[..., :height, :width], samples, stages)
            self.predict_encoded(images, samples, rescale, stages)
        return batch_data_samples

    def predict_encoded(
        self, images: ImageFeatures, samples: list[DetDataSample], rescale: bool = True, stages: Stages | None = None
    ) -> list[DetDataSample]:
        """`predict` for images that are encoded already; `images.index` gives the image of each sample."""
        texts, counts = self.encode_texts(samples, stages)
        if texts is None:
            raise GroundingError(f"{sample_name(samples[0])}: there is no text to ground")
        outputs = [output.detach().cpu() for output in (stages or self).ground(images.repeat(counts), texts)]
        outputs = [output.float() if output.is_floating_point() else output for output in outputs]
        texts = replace(texts, is_token=texts.is_token.cpu(), is_word=texts.is_word.cpu())
        start = 0
        for sample, count in zip(samples, counts, strict=True):
            rows = slice(start, start + count)
            start += count
            instances = self.decode(tuple(output[rows] for output in outputs), texts[rows], sample)
            if rescale:
                instances.bboxes = restore_boxes(instances.bboxes, sample)
            sample.pred_instances = instances
        return samples

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[Tensor, ...]:
        texts, counts = self.encode_texts(batch_data_samples or [])
        if texts is None or batch_data_samples is None:
            raise GroundingError(f"{type(self).__name__} needs data samples with a `text`")
        return self.ground(self.encode_images(batch_inputs, batch_data_samples).repeat(counts), texts)

    def _apply_neck(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(maps if self.neck is None else self.neck(maps))


def _image_shape(sample: DetDataSample, pixels: Tensor) -> tuple[int, ...]:
    return tuple(sample.get("img_shape", pixels.shape[-2:])[:2])


def _distinct_neighbours(pixels: Tensor, samples: Sequence[DetDataSample]) -> tuple[list[int], Tensor | None]:
    """The rows that start a run of equal images, and each row's run; None when all differ."""
    rows, index = [0], [0]
    for row in range(1, len(samples)):
        same_shape = _image_shape(samples[row], pixels) == _image_shape(samples[row - 1], pixels)
        if not (same_shape and torch.equal(pixels[row], pixels[row - 1])):
            rows.append(row)
        index.append(len(rows) - 1)
    return rows, None if len(rows) == len(samples) else torch.tensor(index, device=pixels.device)


def _with_padding(maps: Sequence[Tensor], pixels: Tensor, samples: Sequence[DetDataSample]) -> ImageFeatures:
    shapes = [_image_shape(sample, pixels) for sample in samples]
    if all(shape == tuple(pixels.shape[-2:]) for shape in shapes):
        return ImageFeatures(tuple(maps))
    is_padding = pixels.new_ones((len(samples), *pixels.shape[-2:]), dtype=torch.bool)
    for mask, (height, width) in zip(is_padding, shapes, strict=True):
        mask[:height, :width] = False
    return ImageFeatures(tuple(maps), tuple(_resize_mask(is_padding, level) for level in maps))


def _resize_mask(mask: Tensor, level: Tensor) -> Tensor:
    return F.interpolate(mask[None].float(), size=level.shape[-2:])[0].bool()
