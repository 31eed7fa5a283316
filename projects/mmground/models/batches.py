"""Running a detector's two encoding stages over a batch of samples, once for each distinct image and text.

Where the feature cache has attached an encoder's output to the samples, only the neck behind that encoder runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.features import ImageFeatures, Stages, TextFeatures, TextOutput, Tokens, distinct, upload
from mmground.models.samples import sample_name, texts_of
from mmground.models.stored import padded_images, stored_images, stored_rows

if TYPE_CHECKING:
    from mmground.models.detector import GroundingDetector


@dataclass
class TextBatch:
    """The distinct texts of some samples."""

    tokens: Tokens
    stored: list[Tensor | None]  # the language model's output for each, where the feature cache has it
    index: Tensor | None  # which of them each row is; None when all rows differ
    counts: list[int]  # how many rows each sample has

    @classmethod
    def of(cls, model: "GroundingDetector", samples: Sequence[DetDataSample]) -> "TextBatch":
        asked = [texts_of(model, sample) for sample in samples]
        owners = [sample for sample, texts in zip(samples, asked, strict=True) for _ in texts]
        texts = [text for rows in asked for text in rows]
        if not texts:
            raise GroundingError(f"{type(model).__name__} needs data samples with a `text`")
        is_class = [bool(sample.get("class_prompts")) for sample in owners]
        first, index = distinct(list(zip(texts, is_class, strict=True)))
        texts = [texts[row] for row in first]
        tokens = model.tokenizer(texts, [sample_name(owners[row]) for row in first])
        tokens.is_class = torch.tensor(is_class)[first]
        return cls(tokens, stored_rows(samples, texts), index, list(map(len, asked)))

    def language_features(self, model: "GroundingDetector") -> Tensor:
        """The language model's output. It runs only for the texts that are not stored, such as edited captions."""
        is_known = torch.tensor([row is not None for row in self.stored])
        if not is_known.any():
            return run_language_model(model, self.tokens)
        rows = torch.cat([row for row in self.stored if row is not None])
        batch = rows.new_zeros((*self.tokens.ids.shape, rows.shape[-1]))
        batch[self.tokens.is_token & is_known[:, None]] = rows
        if not is_known.all():
            batch[~is_known] = run_language_model(model, self.tokens[~is_known]).float().cpu()
        return upload(batch, next(model.language_model.parameters()).device)

    def spread(self, output: TextOutput) -> TextFeatures:
        """A text stage's output for the distinct texts, with a row for each text that was asked."""
        features = self.tokens.encoded(output)
        return features if self.index is None else features[self.index]


def run_language_model(model: "GroundingDetector", tokens: Tokens) -> Tensor:
    device = next(model.language_model.parameters()).device
    return model.language_model(upload(tokens.ids, device), upload(tokens.is_token, device))


def encode_texts(
    model: "GroundingDetector", samples: Sequence[DetDataSample], stages: Stages | None = None
) -> tuple[TextFeatures, list[int]]:
    """The features of all rows of the samples, and how many rows each sample has."""
    batch = TextBatch.of(model, samples)
    if any(row is not None for row in batch.stored):
        return batch.spread(model.apply_text_neck(batch.tokens, batch.language_features(model))), batch.counts
    return batch.spread((stages or model).encode_tokens(batch.tokens)), batch.counts


def encode_images(model: "GroundingDetector", pixels: Tensor, samples: Sequence[DetDataSample]) -> ImageFeatures:
    """The maps of a batch.

    Outside training, neighbours in the batch with the same pixels are encoded once. In training, `feature_augment`
    may move the samples' boxes.
    """
    images, augments = stored_images(samples), model.training and model.feature_augment is not None
    shapes = [tuple(sample.get("img_shape", pixels.shape[-2:])[:2]) for sample in samples]
    if images is None and not model.takes_padding and set(shapes) != {tuple(pixels.shape[-2:])}:
        rows, index = _distinct_images(pixels, shapes)
        whole = (pixels[row : row + 1, :, : shapes[row][0], : shapes[row][1]] for row in rows)
        images = padded_images([[level[0] for level in model.backbone(each)] for each in whole], index, pixels.device)
    if images is None:
        rows, index = distinct(range(len(samples))) if model.training else _distinct_images(pixels, shapes)
        pixels = pixels if index is None else pixels[rows]
        maps = tuple(model.backbone(pixels)) if augments else model.extract_feat(pixels)
        images = _masked(ImageFeatures(maps, index=index), _padding(pixels, [shapes[row] for row in rows]))
        if not augments:
            return images
    if augments:
        images = model.feature_augment(images, samples)
    is_padding = images.is_padding[0] if images.is_padding else None
    return _masked(replace(images, maps=model.apply_neck(images.maps)), is_padding)


def _distinct_images(pixels: Tensor, shapes: Sequence[tuple[int, ...]]) -> tuple[list[int], Tensor | None]:
    """`distinct`, keyed by the first row of each run of equal images. The pixels stay on their device."""
    keys = [0]
    for row in range(1, len(shapes)):
        keys.append(keys[-1] if shapes[row] == shapes[row - 1] and torch.equal(pixels[row], pixels[row - 1]) else row)
    return distinct(keys, pixels.device)


def _padding(pixels: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor | None:
    """(N, H, W), True outside each image's own shape; None when nothing is padded."""
    if set(shapes) == {tuple(pixels.shape[-2:])}:
        return None
    is_padding = pixels.new_ones((len(shapes), *pixels.shape[-2:]), dtype=torch.bool)
    for mask, (height, width) in zip(is_padding, shapes, strict=True):
        mask[:height, :width] = False
    return is_padding


def _masked(images: ImageFeatures, is_padding: Tensor | None) -> ImageFeatures:
    """The images with a mask of any size as the padding of each level."""
    if is_padding is None:
        return images
    masks = (F.interpolate(is_padding[None].float(), size=level.shape[-2:])[0].bool() for level in images.maps)
    return replace(images, is_padding=tuple(masks))
