"""A text's subject and its landmarks, and whether it is a request or a caption."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn import functional as F

from mmground.models import TextFeatures
from mmground.models.features import upload
from mmground.models.layers import mlp
from open_vocab.indexing import indices
from open_vocab.phrase_finder import ARTICLES, PhraseFinder, TokenReader, boundary_loss
from open_vocab.referring.labels import Expression, expressions_of, is_parsed


class Parsed(NamedTuple):
    """The `FoundPhrases` of B texts of T tokens, and their roles. The first token stands for an implied subject."""

    tokens: Tensor
    end_logits: Tensor
    lengths: Tensor
    vectors: Tensor
    words: Tensor  # (B, T, C) the features that the rounds read
    subject: Tensor  # (B, T) 1 at the subject, else 0
    person: Tensor  # (B, T) the probability that the phrase which ends here is a person
    request: Tensor  # (B, T) 1 throughout a request, else 0


@MODELS.register_module()
class ExpressionParser(PhraseFinder):
    """A `PhraseFinder` that also marks a text's subject, which is only implied in "second from left".

    Args:
        with_captions: Tell requests from captions and bare nouns. Requests then have a reader of their own, so that
            learning them changes no caption's phrases. Otherwise every text is a request.
        kwargs: As in `PhraseFinder`.
    """

    def __init__(self, with_captions: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.roles = mlp(self.embed_dims, self.embed_dims, 2 + with_captions, start_small=with_captions)
        nn.init.constant_(cast(nn.Linear, self.roles[-1]).bias[2:], -2)  # until it has learned, no text is a request
        self.requests = TokenReader(*self.sizes) if with_captions else None

    def read_request(self, features: Tensor, texts: TextFeatures) -> tuple[Tensor, ...]:
        """The outputs of `read`; the (B, T) logits of the subject's end, and of a person; (B, 1) those of a request."""
        words, *boundaries = (self.requests or self).read(features, texts.is_token)
        subject, person, *request = self.roles(words).float().unbind(-1)
        is_first = indices(texts.is_word, 1) == 0
        subject = subject.masked_fill(~(texts.is_word | is_first), -1e4)
        return words, *boundaries, subject, person, (request[0] if request else torch.full_like(person, 30))[:, :1]

    def forward(self, texts: TextFeatures) -> Parsed:  # type: ignore[override]
        assert texts.is_class is not None
        features, places = self.features(texts), indices(texts.is_word, 1)
        words, ends, links, subjects, person, request = self.read_request(features, texts)
        is_request, subject = (request > 0) & ~texts.is_class[:, None], subjects.argmax(1, keepdim=True)
        tokens, ends = words, 60.0 * ((ends > 0) | (places == subject)) - 30
        if self.requests is not None:
            tokens, caption_ends, caption_links = self.read(features, texts.is_token)
            ends, links = torch.where(is_request, ends, caption_ends), torch.where(is_request, links, caption_links)
        found = self.phrases(texts, tokens, ends, links)
        merits = subjects - places / 50 + 100 * (found.end_logits > 0) + 1000 * found.is_end
        is_subject = (places == torch.where(is_request, subject, merits.argmax(1, keepdim=True))).float()
        return Parsed(*found, words, is_subject, person.sigmoid(), is_request * torch.ones_like(person))

    def with_article(self, in_phrase: Tensor, ids: Tensor) -> Tensor:
        """The (B, T) tokens of each text's subject, and the article before them, as a caption's phrase has it."""
        is_article = (ids[..., None] == self.spare_words[: len(ARTICLES), 0]).any(-1)
        return in_phrase | (in_phrase.roll(-1, 1) & is_article)

    def true_phrases(self, sample: DetDataSample) -> list[str]:
        if self.requests is not None and not is_parsed(sample):
            return super().true_phrases(sample)
        return [part.words for each in expressions_of(sample) for part in each.parts or ()]

    def parse_loss(
        self, texts: TextFeatures, expressions: Sequence[Expression], samples: Sequence[DetDataSample]
    ) -> tuple[Parsed, Tensor]:
        """The true parts, for the rounds to train on, and the parser's loss against them."""
        words, ends, links, subject_logits, person_logits, request = self.read_request(self.features(texts), texts)
        targets = self._parts(texts, expressions, samples)
        lengths, vectors, subjects, flags = (upload(part, words.device) for part in targets)
        loss = boundary_loss(ends, links, lengths, texts) + F.cross_entropy(subject_logits, subjects)
        logits = torch.cat([person_logits.gather(1, subjects[:, None]), request], 1)
        loss = loss + 2 * F.binary_cross_entropy_with_logits(logits, flags)
        subject = F.one_hot(subjects, words.shape[1]).float()
        person = torch.where(subjects[:, None] > 0, flags[:, :1], person_logits.detach().sigmoid())
        return Parsed(words, lengths - 0.5, lengths, vectors, words, subject, person, torch.ones_like(person)), loss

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
        flags = torch.tensor([(each.is_person, each.is_request) for each in expressions]).float()
        return torch.from_numpy(lengths), vectors, torch.from_numpy(subjects), flags
