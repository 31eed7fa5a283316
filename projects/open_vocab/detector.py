"""`dq-detr-open`: DQ-DETR's dual queries over the candidates of a frozen open-vocabulary detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from dq_detr.memory import Memory
from mmground.decoding import Reading
from mmground.models import GroundingDetector, ImageFeatures, TextFeatures, Tokens
from mmground.models.detector import FineTuning
from mmground.models.extraction import extraction_outputs
from open_vocab.candidates import Cells, Matched, Proposals, match, merged, rows_or_first
from open_vocab.class_heads import KnownClasses
from open_vocab.class_learner import HeadLearner
from open_vocab.hypernyms import Hypernyms
from open_vocab.phrase_finder import FoundPhrases, PhraseFinder


@MODELS.register_module()
class OpenDQDETR(GroundingDetector):
    """The model of `dq-detr-open`.

    A phrase finder names the objects of a text, the frozen detector proposes their boxes, and dual queries correct
    those in the light of the whole text. A class gets the frozen detector's own boxes.

    Args:
        text_neck: A `PhraseFinder`.
        encoder: A `ProposalEncoder`.
        classes: The prompts of the classes that the neck has been taught.
        general_words: A table of `Hypernyms` for the frozen detector. Training does without it.
        kwargs: As in `GroundingDetector`, with an `OwlProposer`, a `ProposalNeck` and a `ProposalHead`.
    """

    takes_padding = False
    has_fixed_classes = False

    def __init__(
        self,
        text_neck: dict[str, Any],
        encoder: dict[str, Any],
        classes: Sequence[str] = (),
        general_words: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.text_neck: PhraseFinder = MODELS.build(text_neck)
        self.encoder = MODELS.build(encoder)
        self.classes = KnownClasses(classes, self.text_neck) if classes else None
        self.general_words = Hypernyms(general_words) if general_words else None
        if self.general_words and self.general_words.vectors.shape[1] != self.text_neck.phrase_encoder.out_channels:
            self.general_words = None  # another frozen detector, whose vectors match no word of the table

    @property
    def reading(self) -> Reading:
        return replace(super().reading, max_boxes=self.encoder.num_proposals)

    @property
    def phrase_vectors(self) -> PhraseFinder:
        return self.text_neck

    def fine_tuning(self, classes: Sequence[str], most_boxes: int) -> FineTuning:
        """Captions train the phrase finder and the decoder."""
        return FineTuning({"optim_wrapper.optimizer.lr": 7e-4})

    def class_learner(self, prompts: Sequence[str]) -> HeadLearner:
        return HeadLearner(self, prompts)

    def fix_classes(self, texts: TextFeatures) -> None:
        """Leaves the decoder and the unused hypernyms out of an export. Both saw non-commercial photographs."""
        self.has_fixed_classes = True
        if self.general_words is not None:
            self.general_words.keep_only(FoundPhrases(texts.features, *texts.extras).vectors.flatten(0, 1))

    def apply_text_neck(self, tokens: Tokens, features: Tensor) -> FoundPhrases:
        return self.text_neck(tokens.encoded(features))

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) xyxy boxes, and their (B, Q, T) scores shared among their words. A crowded class raises Q."""
        assert texts.is_class is not None
        found, rows = FoundPhrases(texts.features, *texts.extras), rows_or_first(~texts.is_class)
        every = torch.ones_like(texts.is_class, dtype=torch.long).cumsum(0) - 1
        with torch.autocast(rows.device.type, enabled=False):
            matched = self.match(images.of_texts(every), found.vectors[every, found.lengths.argmax(1)])
            boxes, scores = self.encoder.of_classes(matched, texts.is_class, self.bbox_head.repeat_iou)
        words = scores[..., None] * F.normalize(texts.is_word.float(), p=1, dim=-1)[:, None]
        if self.has_fixed_classes:
            return boxes, words
        sentences = self.bbox_head(
            *self.propose(images.of_texts(rows), texts[rows], FoundPhrases(*(part[rows] for part in found)))
        )
        boxes, words = (merged(*pair, rows, ~texts.is_class) for pair in zip((boxes, words), sentences, strict=True))
        return boxes, words

    def match(self, images: ImageFeatures, vectors: Tensor) -> Matched:
        """The frozen detector's boxes for one vector of each text."""
        assert images.index is not None
        known = None if self.classes is None else self.classes.index_of(vectors)
        is_padding = images.is_padding[0] if images.is_padding else None
        general = None if self.training else self.general_words
        return match(Cells(*images.maps), is_padding, images.index, vectors, known, general)

    def propose(self, images: ImageFeatures, texts: TextFeatures, found: FoundPhrases) -> tuple[Memory, Proposals]:
        """What the decoder reads, and the boxes that its queries start from."""
        rows, ends = found.is_end.nonzero().unbind(1)
        with torch.autocast(rows.device.type, enabled=False):
            proposals = self.encoder(self.match(images.of_texts(rows), found.vectors[rows, ends]), found)
        return Memory.build(_features_only(images), replace(texts, features=found.tokens)), proposals

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        boxes, words = outputs
        probabilities = torch.cat([words, 1 - words.sum(-1, keepdim=True).clamp(max=1)], -1)
        return extraction_outputs(bbox_xyxy_to_cxcywh(boxes), probabilities, texts.is_word, self.bbox_head.mask_ratio)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        batch = self.tokenize(batch_data_samples)
        images = self.encode_images(batch_inputs, batch_data_samples).repeat(batch.counts)
        rows = batch.prompt_samples()
        texts = batch.spread(self.run_language_model(batch.tokens, batch.stored))
        found, boundary_loss = self.text_neck.loss(texts, rows)
        losses = self.bbox_head.loss(*self.propose(images, texts, found), rows)
        return {name: value / found.is_end.sum() for name, value in losses.items()} | {"loss_boundary": boundary_loss}


def _features_only(images: ImageFeatures) -> ImageFeatures:
    return ImageFeatures(images.maps[:1], images.is_padding and images.is_padding[:1], images.index)
