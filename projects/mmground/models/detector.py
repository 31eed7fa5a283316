"""The base of every detector that reads a caption."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.formats.records import rows_by_key
from mmground.models.classes import class_instances, class_samples, item_instances, item_sample, list_items
from mmground.models.features import ImageFeatures, TextFeatures, Tokens, distinct
from mmground.models.replay import (
    encoder_output,
    intercepted,
    padded_images,
    replayed_texts,
    stored_images,
    stored_rows,
)
from mmground.models.samples import restore_boxes, sample_name
from mmground.models.tokenization import TextTokenizer
from mmground.spans import Span

_CELLS_AT_ONCE, _MIN_TEXTS_AT_ONCE = 100_000, 16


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
    """Three stages, and `decode`. Training, the feature cache, inference and an export all run a network by them.

    A subclass gives `ground`, `decode` and `loss`, and may ask several texts of one sample through `queries`. One
    without a `backbone` gives `extract_feat`, and one without a `language_model` gives `encode_tokens` and `tokenizer`.

    Args:
        backbone, neck: Give the image's feature maps. The feature cache stores the backbone's output.
        language_model: An `HFTextEncoder`.
        bbox_head: The head.
        feature_augment: Changes the backbone's maps in training; see `MirrorFeatures`.
        text_neck: Follows the text encoder, as `neck` does the backbone; see `PhraseFinder`.
    """

    comes_trained = False  # True where building the detector loads all of its weights, so that it needs no file

    def __init__(
        self,
        backbone: dict[str, Any] | None = None,
        language_model: dict[str, Any] | None = None,
        bbox_head: dict[str, Any] | None = None,
        neck: dict[str, Any] | None = None,
        feature_augment: dict[str, Any] | None = None,
        train_cfg: dict[str, Any] | None = None,
        test_cfg: dict[str, Any] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        text_neck: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        configs = (backbone, neck, language_model, bbox_head, feature_augment, text_neck)
        parts: list[Any] = [MODELS.build(cfg) if cfg else None for cfg in configs]
        self.backbone, self.neck, self.language_model, self.bbox_head, self.feature_augment, self.text_neck = parts
        self.train_cfg = train_cfg or {}
        self.test_cfg = test_cfg or {}

    @property
    def tokenizer(self) -> TextTokenizer:
        return self.language_model.tokenizer

    @property
    def splits_lists(self) -> bool:
        """Whether each item of a text such as "cat . red cup" is asked by itself."""
        return bool(self.test_cfg.get("split_lists"))

    def probe_size(self, height: int, width: int) -> tuple[int, int]:
        """The size of the made-up images that trace and check the model: one that it takes, near the one asked for."""
        return height, width

    def queries(self, sample: DetDataSample) -> list[str]:
        """The texts that the network is asked for one sample, each in a row of its own."""
        return [sample.text]

    def texts_of(self, sample: DetDataSample) -> list[str]:
        """`queries`, or a text for each class of a class list, or for each item of a text that is a list."""
        if prompts := sample.get("class_prompts"):
            return [self.text_neck.class_text(prompt) if self.text_neck else prompt for prompt in prompts]
        return [sample.text[start:end] for start, end in self.items_of(sample)] or self.queries(sample)

    def items_of(self, sample: DetDataSample) -> list[Span]:
        """The items of a text that is a list, where `splits_lists` has each asked by itself."""
        return list_items(sample.text) if self.splits_lists else []

    def training_rows(self, sample: DetDataSample) -> list[DetDataSample]:
        """A sample for each of `texts_of`, with that text, its phrases and their boxes."""
        if sample.get("class_prompts"):
            return class_samples(sample, self.texts_of(sample))
        return [item_sample(sample, item)[0] for item in self.items_of(sample)] or [sample]

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(batch_inputs)
        return tuple(maps if self.neck is None else self.neck(maps))

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        device = next(self.language_model.parameters()).device
        features = self.language_model(tokens.ids.to(device), tokens.is_token.to(device))
        return features if self.text_neck is None else self.text_neck(tokens.encoded(features))

    @abstractmethod
    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The raw outputs, each with a row for each text. Tensor operations only, so that it can be exported."""

    @abstractmethod
    def decode(self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample) -> InstanceData:
        """One sample's `pred_instances`, in the network's input pixels, from the rows of its queries on the host."""

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        """What an ONNX export returns for the outputs of `ground`."""
        return {f"output_{number}": output for number, output in enumerate(outputs)}

    def class_outputs(
        self, outputs: tuple[Tensor, ...], texts: TextFeatures, sample: DetDataSample
    ) -> tuple[Tensor, Tensor]:
        """The (classes, Q, 4) xyxy fractions and (classes, Q) scores of a class list, from the rows of its texts."""
        named = self.named_outputs(outputs, texts)
        return named["boxes"], named["scores"]

    def encode_texts(
        self, samples: Sequence[DetDataSample], stages: Stages | None = None
    ) -> tuple[TextFeatures | None, list[int]]:
        """The features of all queries, or None when there is none, and how many each sample has."""
        queries = [self.texts_of(sample) for sample in samples]
        counts = [len(texts) for texts in queries]
        names = {text: sample_name(s) for s, texts in zip(samples, queries, strict=True) for text in texts}
        if not names:
            return None, counts
        tokens = self.tokenizer(list(names), list(names.values()))
        stored = stored_rows(samples, names)
        if any(row is not None for row in stored):
            with intercepted(self, "language_model", partial(replayed_texts, stored)):
                features = tokens.encoded(self.encode_tokens(tokens))
        else:
            features = tokens.encoded((stages or self).encode_tokens(tokens))
        index = distinct([text for texts in queries for text in texts])[1]
        return features if index is None else features[index], counts

    def encode_lessons(self, samples: Sequence[DetDataSample]) -> tuple[Any, list[int]]:
        """`encode_texts` for a loss. A text neck is told the true phrases."""
        if self.text_neck is None:
            return self.encode_texts(samples)
        rows = [row for sample in samples for row in self.training_rows(sample)]
        return self.text_neck.teach(partial(self.encode_texts, samples), rows)

    def encode_images(
        self, batch_inputs: Tensor, samples: Sequence[DetDataSample], stages: Stages | None = None
    ) -> ImageFeatures:
        """The maps of a batch, from stored features where the pipeline gave them.

        Outside training, neighbours in the batch with the same pixels are encoded once. In training,
        `feature_augment` may move the samples' boxes.
        """
        stored, augments = stored_images(samples), self.training and self.feature_augment is not None
        if stored is None and not getattr(self.backbone, "takes_padding", True):
            stored = _one_by_one(self, batch_inputs, samples)
        if stored is None and not augments:
            rows, index = distinct(range(len(samples))) if self.training else _distinct_images(batch_inputs, samples)
            pixels = batch_inputs if index is None else batch_inputs[rows]
            maps = (stages or self).extract_feat(pixels)
            return replace(_with_padding(maps, pixels, [samples[row] for row in rows]), index=index)

        def backbone(encoder: nn.Module, pixels: Tensor) -> tuple[Tensor, ...]:
            nonlocal stored
            stored = stored or _with_padding(encoder(pixels), batch_inputs, samples)
            return (self.feature_augment(stored, samples) if augments else stored).maps

        if stored is not None:  # blank pixels of the right size, which take no memory
            size = (max(sample.img_shape[axis] for sample in samples) for axis in (0, 1))
            batch_inputs = batch_inputs.new_zeros(()).expand(len(stored.maps[0]), 3, *size)
        with intercepted(self, "backbone", backbone):
            maps = self.extract_feat(batch_inputs)
        assert stored is not None, "`feature_augment` needs an `extract_feat` that calls the backbone"
        is_padding = stored.is_padding and tuple(_resize_mask(stored.is_padding[0], level) for level in maps)
        return ImageFeatures(maps, is_padding, stored.index)

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: list[DetDataSample],
        rescale: bool = True,
        stages: Stages | None = None,
    ) -> list[DetDataSample]:
        """Fill each sample's `pred_instances`. Images of one size run together, so padding never changes a result."""
        if not all(isinstance(sample.get("text"), str) for sample in batch_data_samples):
            raise GroundingError(
                f"{type(self).__name__} needs a text: `texts=` of DetInferencer, `text_prompt=` of inference_detector"
            )
        rows_by_size = rows_by_key(tuple(sample.img_shape[:2]) for sample in batch_data_samples)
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
        outputs = _in_parts((stages or self).ground, images.repeat(counts), texts)
        outputs = [output.float() if output.is_floating_point() else output for output in outputs]
        texts = replace(texts, is_token=texts.is_token.cpu(), is_word=texts.is_word.cpu())
        start = 0
        for sample, count in zip(samples, counts, strict=True):
            rows = slice(start, start + count)
            start += count
            own = tuple(output[rows] for output in outputs)
            if sample.get("class_prompts"):
                instances = class_instances(*self.class_outputs(own, texts[rows], sample), sample)
            elif items := self.items_of(sample):
                parts = [slice(row, row + 1) for row in range(count)]
                decoders = [
                    partial(self.decode, tuple(output[part] for output in own), texts[rows][part]) for part in parts
                ]
                instances = item_instances(decoders, items, sample)
            else:
                instances = self.decode(own, texts[rows], sample)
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


def _in_parts(ground: Callable[..., Any], images: ImageFeatures, texts: TextFeatures) -> list[Tensor]:
    """The outputs on the host. A long class list runs a part at a time, which bounds its memory."""
    count, cells = len(texts.features), sum(level[0, 0].numel() for level in images.maps)
    step = max(_MIN_TEXTS_AT_ONCE, _CELLS_AT_ONCE // cells)
    if count <= step or images.index is None:
        return [output.detach().cpu() for output in ground(images, texts)]
    rows = [slice(start, start + step) for start in range(0, count, step)]
    parts = [_in_parts(ground, replace(images, index=images.index[part]), texts[part]) for part in rows]
    return list(map(torch.cat, zip(*parts, strict=True)))


def _one_by_one(model: GroundingDetector, pixels: Tensor, samples: Sequence[DetDataSample]) -> ImageFeatures | None:
    """The backbone's maps of a padded batch, as the feature cache would give them; None when nothing is padded."""
    shapes = [_image_shape(sample, pixels) for sample in samples]
    if set(shapes) == {tuple(pixels.shape[-2:])}:
        return None
    rows, index = _distinct_images(pixels, samples)
    whole = [pixels[row : row + 1, :, : shapes[row][0], : shapes[row][1]] for row in rows]
    maps = [[level[0] for level in encoder_output(model, "backbone", model.extract_feat, image)] for image in whole]
    return padded_images(maps, index, pixels.device)


def _image_shape(sample: DetDataSample, pixels: Tensor) -> tuple[int, ...]:
    return tuple(sample.get("img_shape", pixels.shape[-2:])[:2])


def _distinct_images(pixels: Tensor, samples: Sequence[DetDataSample]) -> tuple[list[int], Tensor | None]:
    """`distinct`, keyed by the first row of each run of equal images. The pixels stay on their device."""
    keys = [0]
    for row in range(1, len(samples)):
        same_shape = _image_shape(samples[row], pixels) == _image_shape(samples[row - 1], pixels)
        keys.append(keys[-1] if same_shape and torch.equal(pixels[row], pixels[row - 1]) else row)
    return distinct(keys, pixels.device)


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
