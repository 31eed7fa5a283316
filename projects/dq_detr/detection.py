"""Object detection as grounding: the caption is a list of class names, and each name is a phrase."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models.extraction import to_pixels
from mmground.models.features import phrase_token_masks
from mmground.models.samples import given_phrases, sample_name
from mmground.models.tokenization import TextTokenizer
from mmground.spans import Phrase, phrase_text


@dataclass
class ClassCaption:
    """A run of classes, from class `first` on, that fits the text encoder."""

    text: str
    phrases: Sequence[Phrase]
    first: int


def split_classes(sample: DetDataSample, tokenizer: TextTokenizer) -> list[ClassCaption]:
    """Divide a sample's caption between class names, into as few captions as the token limit allows."""
    phrases = given_phrases(sample)
    if not phrases:
        raise GroundingError(f"{sample_name(sample)}: detection needs the class names as given phrases")
    if not (captions := _split(sample.text, tuple(tuple(map(tuple, spans)) for spans in phrases), tokenizer)):
        raise GroundingError(f"{sample_name(sample)}: a long list of classes must name them in the phrases' order")
    return captions


@lru_cache(maxsize=4)  # a data set has one caption, and each sample asks for its parts twice
def _split(text: str, phrases: tuple[Phrase, ...], tokenizer: TextTokenizer) -> list[ClassCaption]:
    starts = [min(start for start, _ in spans) for spans in phrases]
    ends = [max(end for _, end in spans) for spans in phrases]
    if tokenizer.count(text) <= tokenizer.max_tokens:
        return [ClassCaption(text, phrases, 0)]
    captions, first = [], 0
    while first < len(phrases) and starts == sorted(starts):
        origin = starts[first]
        stop = bisect_right(ends, tokenizer.max_tokens, first, key=lambda end: tokenizer.count(text[origin:end]))
        stop = max(stop, first + 1)  # a name that is too long by itself is refused by the tokenizer
        shifted = [[[start - origin, end - origin] for start, end in spans] for spans in phrases[first:stop]]
        captions.append(ClassCaption(text[origin : ends[stop - 1]], shifted, first))
        first = stop
    return captions


def caption_sample(sample: DetDataSample, caption: ClassCaption) -> DetDataSample:
    """A training sample for one caption, with the boxes of its classes."""
    if len(caption.phrases) == len(sample.tokens_positive):
        return sample
    part = DetDataSample(metainfo={**sample.metainfo, "text": caption.text, "tokens_positive": caption.phrases})
    labels = sample.gt_instances.labels - caption.first
    inside = (labels >= 0) & (labels < len(caption.phrases))
    part.gt_instances = InstanceData(bboxes=sample.gt_instances.bboxes[inside], labels=labels[inside])
    return part


def detect_instances(
    boxes: Tensor,
    probabilities: Tensor,
    offsets: Tensor,
    captions: list[ClassCaption],
    sample: DetDataSample,
    max_per_img: int,
) -> InstanceData:
    """The best (query, class) pairs of all captions. A class's score is the sum of p over its name's tokens."""
    class_scores = torch.cat(
        [
            row[:, :-1] @ torch.from_numpy(phrase_token_masks(caption.phrases, tokens.numpy())).float().T
            for row, tokens, caption in zip(probabilities, offsets, captions, strict=True)
        ],
        1,
    )  # (Q, classes)
    caption_of = torch.tensor([row for row, caption in enumerate(captions) for _ in caption.phrases])
    scores, best = class_scores.flatten().sort(descending=True, stable=True)
    queries, labels = best[:max_per_img] // len(caption_of), best[:max_per_img] % len(caption_of)
    spans = [sample.tokens_positive[label] for label in labels.tolist()]
    return InstanceData(
        bboxes=to_pixels(boxes[caption_of[labels], queries], sample),
        scores=scores[:max_per_img],
        labels=labels,
        spans=spans,
        label_names=[phrase_text(sample.text, phrase) for phrase in spans],
    )
