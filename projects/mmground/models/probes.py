"""Synthetic inputs, for tracing a model and for checking a copy of it. They draw on no global random state."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmground.models.detector import GroundingDetector
from mmground.models.features import ImageFeatures, Stages, Tokens

_WORDS = ("the", "red", "one", "on", "the", "left", "of", "a", "green", "square", "and", "two", "blue", "circles")


def probe_pixels(count: int, height: int, width: int, seed: int = 0) -> Tensor:
    """Normalised images with sharp edges at every scale and about the contrast of a photograph."""
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.zeros(count, 3, height, width)
    for cells in (2, 5, 13, 37, 101):
        light, colour = (torch.randn(count, channels, cells, cells, generator=generator) for channels in (1, 3))
        pixels += F.interpolate(light + 0.5 * colour, (height, width)) * 0.9 * cells**-0.3
    return pixels.clamp(-2, 2.2)


def probe_tokens(model: GroundingDetector, lengths: tuple[int, ...], seed: int = 0) -> Tokens:
    """Texts of so many words each, or of fewer where the model's limit asks for that."""
    tokenizer = model.tokenizer
    texts = []
    for row, length in enumerate(lengths):
        words = [_WORDS[(seed + 3 * row + step) % len(_WORDS)] for step in range(length)]
        while len(words) > 1 and tokenizer.count(" ".join(words)) >= tokenizer.max_tokens:
            words.pop()
        texts.append(" ".join(words))
    return tokenizer(texts)


def run_stages(stages: Stages, pixels: Tensor, tokens: Tokens, index: Tensor) -> tuple[Tensor, ...]:
    """The image's maps, the text's features and the raw outputs, in one tuple."""
    maps, texts = stages.extract_feat(pixels), tokens.encoded(stages.encode_tokens(tokens))
    images = ImageFeatures(maps, index=index.to(texts.features.device))
    return (*maps, texts.features, *texts.extras, *stages.ground(images, texts))
