"""The text stage of `OpenReSC`: an expression's subject and its landmarks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn import functional as F

from mmground.models import TextFeatures
from mmground.models.features import upload
from mmground.models.layers import mlp
from open_vocab.phrase_finder import PhraseFinder, boundary_loss
from open_vocab.referring.labels import Expression, part_words


class Parsed(NamedTuple):
    """B expressions of T tokens. A phrase is kept at its last token. The first token stands for an implied subject."""

    tokens: Tensor  # (B, T, C) features in context
    lengths: Tensor  # (B, T) how many tokens the phrase has; 0 where none ends
    vectors: Tensor  # (B, T, D) for the frozen detector
    subject: Tensor  # (B, T) 1 at the subject, else 0
    person: Tensor  # (B, T) at the subject, the probability that it is a person


@MODELS.register_module()
class ExpressionParser(PhraseFinder):
    """A `PhraseFinder` that also marks an expression's subject, which is only implied in "second from left"."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.roles = mlp(self.embed_dims, self.embed_dims, 2)

    def role_logits(self, tokens: Tensor, texts: TextFeatures) -> tuple[Tensor, Tensor]:
        """(B, T): that the subject ends at a token, and that it is then a person."""
        subject, person = self.roles(tokens).float().unbind(-1)
        is_first = torch.ones_like(texts.is_word, dtype=torch.long).cumsum(1) == 1
        return subject.masked_fill(~(texts.is_word | is_first), -1e4), person

    def forward(self, texts: TextFeatures) -> Parsed:  # type: ignore[override]
        assert texts.is_class is not None
        tokens, end_logits, link_logits = self.read(texts)
        subject_logits, person_logits = self.role_logits(tokens, texts)
        places, is_class = torch.ones_like(texts.is_word, dtype=torch.long).cumsum(1) - 1, texts.is_class[:, None]
        last = (places * texts.is_word).amax(1, keepdim=True)
        is_subject = places == torch.where(is_class, last, subject_logits.argmax(1, keepdim=True))
        is_end = (is_subject | ((end_logits > 0) & ~is_class)) & texts.is_word
        is_spare = (places == last) & ~is_end.any(1, keepdim=True)  # an exported graph cannot encode no phrase
        lengths, vectors = self.phrases_at(texts, is_end | is_spare, is_class | (link_logits > 0))
        return Parsed(tokens, lengths * is_end, vectors, is_subject.float(), person_logits.sigmoid() * is_subject)

    def true_phrases(self, sample: DetDataSample) -> list[str]:
        words = part_words(sample.text, (sample.get("phrase_types") or [[]])[0])
        return [] if words is None else [words]

    def parse_loss(
        self, texts: TextFeatures, expressions: Sequence[Expression], samples: Sequence[DetDataSample]
    ) -> tuple[Parsed, Tensor]:
        """The true parts, for the rounds to train on, and the parser's loss against them."""
        tokens, end_logits, link_logits = self.read(texts)
        subject_logits, person_logits = self.role_logits(tokens, texts)
        targets = self._parts(texts, expressions, samples)
        lengths, vectors, subjects, is_person = (upload(part, tokens.device) for part in targets)
        loss = boundary_loss(end_logits, link_logits, lengths, texts) + F.cross_entropy(subject_logits, subjects)
        loss = loss + F.binary_cross_entropy_with_logits(person_logits.gather(1, subjects[:, None])[:, 0], is_person)
        subject = F.one_hot(subjects, tokens.shape[1]).float()
        person = torch.where(subjects[:, None] > 0, is_person[:, None], person_logits.detach().sigmoid())
        return Parsed(tokens, lengths, vectors, subject, person * subject), loss

    def _parts(
        self, texts: TextFeatures, expressions: Sequence[Expression], samples: Sequence[DetDataSample]
    ) -> tuple[Tensor, ...]:
        known = self.known_vectors((part.words for each in expressions for part in each.parts or ()), samples)
        lengths, subjects = np.zeros(texts.is_token.shape, np.float32), np.zeros(len(expressions), np.int64)
        vectors = torch.zeros(*lengths.shape, self.phrase_encoder.out_channels)
        for row, (expression, offsets) in enumerate(zip(expressions, texts.offsets.numpy(), strict=True)):
            for part in expression.parts or ():
                if len(places := np.flatnonzero((offsets[:, 0] < part.end) & (offsets[:, 1] > part.start))):
                    lengths[row, places[-1]], vectors[row, places[-1]] = len(places), known[part.words]
                    subjects[row] = places[-1] if part.is_subject else subjects[row]
        is_person = torch.tensor([each.is_person for each in expressions]).float()
        return torch.from_numpy(lengths), vectors, torch.from_numpy(subjects), is_person
