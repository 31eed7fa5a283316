"""`dq-detr-open`: DQ-DETR's dual queries over the candidates of a frozen open-vocabulary detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from dq_detr.memory import Memory
from mmground.decoding import Reading
from mmground.models import ImageFeatures, TextFeatures
from mmground.models.detector import FineTuning
from mmground.models.extraction import extraction_outputs, sample_token_masks
from open_vocab.base import OpenDetector
from open_vocab.candidates import Matched, Proposals, match
from open_vocab.class_heads import KnownClasses
from open_vocab.class_learner import HeadLearner
from open_vocab.colours import ColourCheck
from open_vocab.hypernyms import Hypernyms
from open_vocab.indexing import indices, merged, rows_or_first
from open_vocab.phrase_finder import FoundPhrases, span_masks
from open_vocab.referring.head import Choice
from open_vocab.referring.labels import Expression, expressions_of, is_parsed
from open_vocab.referring.parser import Parsed
from open_vocab.referring.reranker import LazySecondLook


@MODELS.register_module()
class OpenDQDETR(OpenDetector):
    """The model of `dq-detr-open`.

    A parser names the objects of a text, the frozen detector proposes their boxes, and dual queries correct those in
    the light of the whole text. In a request, such as "all cups but the leftmost", ReSC's rounds decide which boxes
    the subject means. A class gets the frozen detector's own boxes.

    Args:
        encoder: A `ProposalEncoder`.
        classes: The prompts of the classes that the neck has been taught.
        general_words: A table of `Hypernyms` for the frozen detector. The dual queries train without it.
        candidates, subject_head: A `CandidateFinder`, and `CandidateRounds` with sets. They need an `ExpressionParser`
            with captions. Without them, every text is a caption.
        colour_table: That of a `ColourCheck`, which needs that parser too.
        kwargs: As in `OpenDetector`, with a `ProposalNeck` and a `ProposalHead`. The re-ranker is loaded when a request
            first needs it, and an export leaves it out.
    """

    has_fixed_classes = False
    traces_pixels = False

    def __init__(
        self,
        encoder: dict[str, Any],
        classes: Sequence[str] = (),
        general_words: str | None = None,
        candidates: dict[str, Any] | None = None,
        subject_head: dict[str, Any] | None = None,
        colour_table: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = MODELS.build(encoder)
        self.classes = KnownClasses(classes, self.text_neck) if classes else None
        self.general_words = Hypernyms(general_words) if general_words else None
        if self.general_words and self.general_words.vectors.shape[1] != self.text_neck.phrase_encoder.out_channels:
            self.general_words = None  # another frozen detector, whose vectors match no word of the table
        self.candidates: Any = None
        self.subject_head: Any = None
        if candidates and subject_head:
            self.candidates = MODELS.build(candidates, default_args={"parser": self.text_neck})
            self.subject_head = MODELS.build(subject_head, default_args={"num_clues": self.candidates.num_clues})
        else:
            self.reads_pixels, colour_table = False, None
        colours = ColourCheck(colour_table, self.text_neck) if colour_table else None
        self.colours = colours if colours and colours.fits else None

    def build_second_look(self, settings: dict[str, Any]) -> LazySecondLook:
        return LazySecondLook(settings)

    def load_lazy_parts(self) -> None:
        if self.reads_pixels:
            self.second_look.load()

    @property
    def chooser(self) -> tuple[Any, Any]:
        return self.candidates, self.subject_head

    @property
    def reading(self) -> Reading:
        return replace(super().reading, max_boxes=self.encoder.num_proposals)

    def fine_tuning(self, classes: Sequence[str], most_boxes: int) -> FineTuning:
        """Captions train the phrase finder and the decoder, and requests the rounds too.

        The colour check cannot learn, and would overrule the data on such objects as "a white blood cell".
        """
        return FineTuning({"optim_wrapper.optimizer.lr": 7e-4, "model.colour_table": None})

    def class_learner(self, prompts: Sequence[str]) -> HeadLearner:
        return HeadLearner(self, prompts)

    def fix_classes(self, texts: TextFeatures) -> None:
        """Leaves the decoder and the unused hypernyms out of an export. Both saw non-commercial photographs."""
        self.has_fixed_classes = True
        if self.general_words is not None:
            self.general_words.keep_only(_phrases(texts).vectors.flatten(0, 1))

    def ground(self, images: ImageFeatures, texts: TextFeatures) -> tuple[Tensor, ...]:
        """(B, Q, 4) xyxy boxes, their (B, Q, T) scores shared among their words, and perhaps two (B, Q) marks.

        These are 1 for the subject's boxes, and for those that the re-ranker is for. A crowded class raises Q.
        """
        assert texts.is_class is not None
        found, rows = _phrases(texts), rows_or_first(~texts.is_class)
        every = indices(texts.is_class, 0)
        with torch.autocast(rows.device.type, enabled=False):
            matched = self.match(images.of_texts(every), found.vectors[every, found.lengths.argmax(1)])
            boxes, scores = self.encoder.of_classes(matched, texts.is_class, self.bbox_head.repeat_iou)
        classes = boxes, scores[..., None] * F.normalize(texts.is_word.float(), p=1, dim=-1)[:, None]
        if self.has_fixed_classes:
            return classes
        images, sentences = images.of_texts(rows), texts[rows]
        memory, proposals = self.propose(images, sentences, _phrases(sentences))
        outputs = self.bbox_head(memory, proposals)
        if self.subject_head:
            outputs = self.with_subjects(images, sentences, proposals.ends, *outputs)
        pairs = zip((*classes, *[torch.zeros_like(scores)] * 2), outputs, strict=False)
        return tuple(merged(*pair, rows, ~texts.is_class) for pair in pairs)

    def with_subjects(
        self, images: ImageFeatures, texts: TextFeatures, ends: Tensor, boxes: Tensor, words: Tensor
    ) -> tuple[Tensor, ...]:
        """Mark the subject among the decoder's outputs for phrases with these `ends`. The rounds answer a request's.

        An implied subject has all words of its text, unless other phrases have them all. It then has the first token.
        """
        parsed = Parsed(texts.features, *texts.extras)
        words = words * self.colours(images, texts, ends, boxes)[..., None] if self.colours else words
        is_request, unmarked = parsed.request[:, 0] > 0, torch.zeros_like(words[..., 0])
        captions = boxes, words, parsed.subject.gather(1, ends), unmarked
        if not torch.jit.is_tracing() and not is_request.any():
            return captions
        words = words * ((parsed.end_logits > 0) * (1 - parsed.subject)).gather(1, ends)[..., None]
        images, texts = images.of_texts(rows := rows_or_first(is_request)), texts[rows]
        parsed = Parsed(texts.features, *texts.extras)
        choices, choice = self.choose(images, texts, parsed)
        assert choice.members is not None
        logits, needs_pixels = self.reranked(images, texts, choices.boxes, choice, is_request[rows])
        is_best = logits == logits.amax(1, keepdim=True)
        scores = self.any_right(choice.exists[:, None], choices.boxes, is_best, texts.is_word)
        scores = scores * choice.members(logits).sigmoid() * choices.is_real
        scores = scores * self.colours(images, texts, choices.ends[:, :1], choices.boxes) if self.colours else scores
        spans = span_masks(choices.ends, parsed.lengths.gather(1, choices.ends), texts.is_word)  # (B, 1 + L, T)
        has_words = (texts.is_word & ~spans.any(1)).any(1, keepdim=True)
        implied = torch.where(has_words, texts.is_word.float(), parsed.subject)
        named = self.text_neck.with_article(spans[:, 0], texts.ids).float()
        shares = F.normalize(torch.where(choices.ends[:, :1] > 0, named, implied), p=1, dim=-1)
        marks = torch.ones_like(scores)
        subjects = choices.boxes, scores[..., None] * shares[:, None], marks, marks * needs_pixels[:, None]
        others = (part[rows, : -self.candidates.num_candidates] for part in (boxes, words, unmarked, unmarked))
        requests = (torch.cat(pair, 1) for pair in zip(subjects, others, strict=True))
        return tuple(merged(*pair, rows, is_request) for pair in zip(captions, requests, strict=True))

    def reranked(
        self, images: ImageFeatures, texts: TextFeatures, boxes: Tensor, choice: Choice, is_request: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (B, K) logits of the candidates, and the (B,) texts for the re-ranker: requests for a single object."""
        assert choice.members is not None
        logits = choice.logits[:, -1]
        if not self.reads_pixels:
            return logits, torch.zeros_like(is_request)
        is_single = is_request & (choice.members(logits).sigmoid().sum(1) < 1.5)
        choice = choice._replace(place_spread=choice.place_spread.masked_fill(~is_single, torch.inf))
        is_needed = self.second_look.is_needed(choice)
        if images.pixels is not None and is_needed.any():
            logits = self.second_look.load().to(logits.device)(images, texts, boxes, choice)
        return logits, is_needed

    def match(self, images: ImageFeatures, vectors: Tensor, with_hypernyms: bool = True) -> Matched:
        known = None if self.classes is None else self.classes.index_of(vectors)
        return match(images, images.maps, vectors, known, self.general_words if with_hypernyms else None)

    def propose(self, images: ImageFeatures, texts: TextFeatures, found: FoundPhrases) -> tuple[Memory, Proposals]:
        """What the decoder reads, and the boxes that its queries start from."""
        rows, ends = found.is_end.nonzero().unbind(1)
        with torch.autocast(rows.device.type, enabled=False):
            matched = self.match(images.of_texts(rows), found.vectors[rows, ends], not self.training)
            proposals = self.encoder(matched, found)
        features = ImageFeatures(images.maps[:1], images.is_padding and images.is_padding[:1], images.index)
        return Memory.build(features, replace(texts, features=found.tokens)), proposals

    def named_outputs(self, outputs: tuple[Tensor, ...], texts: TextFeatures) -> dict[str, Tensor]:
        boxes, words, *marks = outputs
        probabilities = torch.cat([words, 1 - words.sum(-1, keepdim=True).clamp(max=1)], -1)
        named = extraction_outputs(bbox_xyxy_to_cxcywh(boxes), probabilities, texts.is_word, self.bbox_head.mask_ratio)
        named |= {"is_subject": marks[0] > 0.5} if marks else {}
        return named | {"needs_pixels": marks[1] > 0.5} if marks and self.reads_pixels else named

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        samples, batch = batch_data_samples, self.tokenize(batch_data_samples)
        images = self.encode_images(batch_inputs, samples).repeat(batch.counts)
        texts = batch.spread(self.run_language_model(batch.tokens, batch.stored))
        if self.subject_head and all(map(is_parsed, samples)):
            return self.rounds_losses(images, texts, [(one, each) for one in samples for each in expressions_of(one)])
        rows = batch.prompt_samples()
        found, boundary_loss = self.text_neck.loss(texts, rows)
        losses = self.bbox_head.loss(*self.propose(images, texts, found), rows)
        losses = {name: value / found.is_end.sum() for name, value in losses.items()} | {"loss_boundary": boundary_loss}
        return losses | self.request_losses(images, texts, rows) if self.subject_head else losses

    def request_losses(
        self, images: ImageFeatures, texts: TextFeatures, samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """One loss for the rounds. They learn the boxes of the given phrase that holds a request's subject."""
        with self.fixed_parser():
            *_, subjects, _, requests = self.text_neck.read_request(self.text_neck.features(texts), texts)
        rows = {}
        for row, (end, request) in enumerate(zip(subjects.argmax(1).tolist(), requests[:, 0].tolist(), strict=True)):
            masks = sample_token_masks(samples[row], offsets := texts.offsets[row].numpy())
            if request > 0 and len(labels := np.flatnonzero(masks[:, [end] if end else offsets[:, 1] > 0].all(1))):
                rows[row] = samples[row], Expression(samples[row].text, labels[0])
        if not rows:
            return {"loss_subject": requests.new_zeros(())}
        index = torch.tensor(list(rows), device=requests.device)
        losses = self.rounds_losses(images.of_texts(index), texts[index], list(rows.values()))
        return {"loss_subject": torch.stack(list(losses.values())).sum()}


def _phrases(texts: TextFeatures) -> FoundPhrases:
    return FoundPhrases(texts.features, *texts.extras[:3])
