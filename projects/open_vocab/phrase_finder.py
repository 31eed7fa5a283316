"""The text stage of the open models: find a text's phrases, and encode each as the frozen detector reads it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from mmground.models import TextFeatures, TextTokenizer
from mmground.models.extraction import sample_token_masks
from mmground.models.features import upload
from mmground.models.joint_encoder import EncoderLayer
from mmground.models.layers import mlp, sine_code
from mmground.spans import given_phrases, phrase_text
from open_vocab.indexing import indices

ARTICLES = ("a", "an", "the")


class FoundPhrases(NamedTuple):
    """The phrases of B texts of T tokens. A phrase is kept at its last token."""

    tokens: Tensor  # (B, T, C) features in context
    end_logits: Tensor  # (B, T) a phrase ends here
    lengths: Tensor  # (B, T) how many tokens the phrase has; 0 where none ends
    vectors: Tensor  # (B, T, D) for the frozen detector

    @property
    def is_end(self) -> Tensor:
        return self.lengths > 0.5


def span_masks(ends: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
    """(..., T): the tokens of the phrases with these last tokens and lengths. `like` is any (B, T) tensor."""
    back = ends[..., None] - indices(like[0], 0)
    return (back >= 0) & (back < lengths[..., None].round())


def boundary_loss(end_logits: Tensor, link_logits: Tensor, lengths: Tensor, texts: TextFeatures) -> Tensor:
    """The cross-entropy of the end and link logits against the true (B, T) `lengths`, averaged over the phrases."""
    back = torch.arange(lengths.shape[1], device=lengths.device)
    back = back[:, None] - back  # (end, token)
    is_linked = ((back >= 0) & (back < lengths[..., None] - 1)).any(1)
    errors = F.binary_cross_entropy_with_logits(
        torch.stack([end_logits, link_logits]),
        torch.stack([lengths > 0, is_linked]).float(),
        weight=texts.is_word.float(),
        reduction="sum",
    )
    return errors / (lengths > 0).sum().clamp(min=1)


class TokenReader(nn.Module):
    """Gives tokens their context, and marks the boundaries of phrases."""

    def __init__(self, width: int, embed_dims: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.sizes, self.embed_dims = (width, embed_dims, num_heads, dropout), embed_dims
        self.input = nn.Sequential(nn.Linear(width, embed_dims), nn.LayerNorm(embed_dims), nn.Dropout(dropout))
        self.local = nn.ModuleList(nn.Conv1d(embed_dims, embed_dims, 3, 1, step, step) for step in (1, 2, 4))
        self.context = EncoderLayer(embed_dims, num_heads, 2 * embed_dims, 0.0)
        self.boundaries = mlp(embed_dims, embed_dims, 2)

    def read(self, features: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's feature in context, the logit that it ends a phrase, and that it shares one with the last."""
        tokens = self.input(features)
        for convolution in self.local:
            tokens = tokens + convolution((tokens * is_token[..., None]).transpose(1, 2)).transpose(1, 2).relu()
        places = indices(is_token, 1)[..., None]
        tokens = self.context(tokens, sine_code(places / 8, self.embed_dims, 100), is_token[:, None, None])
        end_logits, link_logits = self.boundaries(tokens).float().unbind(-1)
        return tokens, end_logits, link_logits


@MODELS.register_module()
class PhraseFinder(TokenReader):
    """Finds the phrases of a text, and encodes each for the frozen detector.

    It reads no given phrase, so CMAP is fair. A class's prompt is always one phrase.

    Args:
        phrase_encoder: The frozen detector's text half, such as `OwlPhraseEncoder`. The text must be in its tokens.
        place_words: Words that the frozen detector is not shown at the start of a phrase, as in "the left horse".
        link_words: Words that follow a phrase's head, as in "a cup of ...". A phrase that is too long for the frozen
            detector keeps the words before the first of these. Without one, it keeps its last words.
        least_probability: Of a phrase's end. A text's likeliest phrase is always kept.
    """

    spare_words: Tensor
    link_ids: Tensor

    def __init__(
        self,
        text_dims: int,
        phrase_encoder: dict[str, Any],
        embed_dims: int = 96,
        num_heads: int = 4,
        dropout: float = 0.1,
        place_words: Sequence[str] = (),
        least_probability: float = 0.1,
        link_words: Sequence[str] = (),
    ) -> None:
        encoder = MODELS.build(phrase_encoder)
        super().__init__(text_dims + encoder.token_dims, embed_dims, num_heads, dropout)
        self.phrase_encoder, self.least_probability = encoder, least_probability
        self.tokenizer = TextTokenizer(encoder.backend, 0, 2**31)
        self.vector_settings = [phrase_encoder, sorted(place_words), *link_words]
        links = [self.tokenizer.backend.encode(word).ids[1] for word in link_words]
        self.register_buffer("link_ids", torch.tensor([-1, *links]), persistent=False)
        words = [self.tokenizer.backend.encode(word).ids[1:-1] for word in (*ARTICLES, *place_words)]
        self.register_buffer("spare_words", pad_sequence(list(map(torch.tensor, words)), True, -1), persistent=False)

    def features(self, texts: TextFeatures) -> Tensor:
        """(B, T, C): the language model's features beside the frozen detector's token embeddings."""
        embedded = F.layer_norm(self.phrase_encoder.embed(texts.ids), (self.phrase_encoder.token_dims,))
        return torch.cat([texts.features, embedded], -1)

    def forward(self, texts: TextFeatures) -> FoundPhrases:
        return self.phrases(texts, *self.read(self.features(texts), texts.is_token))

    def phrases(self, texts: TextFeatures, tokens: Tensor, end_logits: Tensor, link_logits: Tensor) -> FoundPhrases:
        """The phrases that the outputs of `read` mark."""
        assert texts.ids is not None and texts.is_class is not None
        ids, is_word, is_class = texts.ids, texts.is_word, texts.is_class[:, None]
        places = indices(ids, 1)
        last = (places * is_word).amax(1, keepdim=True)
        ends = torch.where(is_class, 60.0 * (places == last) - 30, end_logits).masked_fill(~is_word, -1e4)
        is_end = (ends.sigmoid() >= self.least_probability) | (places == ends.argmax(1, keepdim=True))
        is_first = ~((is_class | (link_logits > 0)) & is_word.roll(1, 1))
        first = ((places * is_first)[:, None] * (places[:, None] <= places[..., None])).amax(2)
        lengths = ((places - first + 1) * is_end).float()
        rows, columns = is_end.nonzero().unbind(1)
        in_phrase = span_masks(columns, lengths[rows, columns], ids) & is_word[rows]
        vectors = lengths.new_zeros((*ids.shape, self.phrase_encoder.out_channels))
        vectors[rows, columns] = self.encode(ids[rows], in_phrase, is_class[rows]).float()
        return FoundPhrases(tokens, ends.clamp(min=-30), lengths, vectors)

    def encode(self, ids: Tensor, in_phrase: Tensor, is_class: Tensor) -> Tensor:
        """The vector of each row's phrase, without the articles that it starts with, or a sentence's place words."""
        words, width = self.spare_words, int(self.spare_words.shape[1])  # (W, pieces)
        windows = torch.stack([ids.roll(-step, 1) for step in range(width)], -1)[:, :, None]
        is_kept = is_class[..., None] & (torch.arange(len(words), device=ids.device) >= len(ARTICLES))
        starts = ((windows == words) | (words < 0)).all(-1) & ~is_kept  # (M, T, W)
        is_spare = torch.stack([(starts & (words[:, n] >= 0)).any(-1).roll(n, 1) for n in range(width)]).any(0)
        is_last = in_phrase.long().cumsum(1) == in_phrase.sum(1, keepdim=True)
        in_phrase = in_phrase & ((in_phrase & (is_last | ~is_spare)).long().cumsum(1) > 0)
        places, limit = in_phrase.long().cumsum(1), self.phrase_encoder.max_tokens
        is_link = (ids[..., None] == self.link_ids).any(-1) & in_phrase & (places > 1)
        in_phrase = in_phrase & (is_class | (places <= limit) | (is_link.long().cumsum(1) == 0))
        return self.phrase_encoder(ids, in_phrase, is_class)

    @torch.no_grad()
    def vectors_of(self, phrases: Sequence[str], are_classes: bool = False) -> Tensor:
        """The frozen detector's (M, D) vectors of M phrases, or of M class prompts."""
        tokens = self.tokenizer(phrases)
        ids, is_word = (part.to(self.spare_words.device) for part in (tokens.ids, tokens.is_word))
        return self.encode(ids, is_word, torch.full_like(is_word[:, :1], are_classes))

    def true_phrases(self, sample: DetDataSample) -> list[str]:
        """The texts whose `vectors_of` training needs for a sample."""
        return [phrase_text(sample.text, spans).lower() for spans in given_phrases(sample)] or [sample.text.lower()]

    def loss(self, texts: TextFeatures, samples: Sequence[DetDataSample]) -> tuple[FoundPhrases, Tensor]:
        """The samples' true phrases, for the decoder to train on, and the `boundary_loss`."""
        tokens, end_logits, link_logits = self.read(self.features(texts), texts.is_token)
        lengths, vectors = (upload(part, tokens.device) for part in self._truth(texts, samples))
        loss = boundary_loss(end_logits, link_logits, lengths, texts)
        return FoundPhrases(tokens, end_logits, lengths, vectors), loss

    def known_vectors(self, phrases: Iterable[str], samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """At least the vectors of these phrases, on the host. Those in the feature cache are not computed again."""
        known = {key: row for s in samples if "stored_features" in s for key, row in s.stored_features.phrases.items()}
        if new := sorted(set(phrases) - known.keys()):
            known |= zip(new, self.vectors_of(new).cpu(), strict=True)
        return known

    def _truth(self, texts: TextFeatures, samples: Sequence[DetDataSample]) -> tuple[Tensor, Tensor]:
        phrases = [self.true_phrases(sample) for sample in samples]
        known = self.known_vectors((text for of_sample in phrases for text in of_sample), samples)
        lengths = torch.zeros(texts.is_token.shape)
        vectors = torch.zeros(*lengths.shape, self.phrase_encoder.out_channels)
        for row, (sample, of_sample) in enumerate(zip(samples, phrases, strict=True)):
            for mask, text in zip(sample_token_masks(sample, texts.offsets[row].numpy()), of_sample, strict=True):
                if len(places := np.flatnonzero(mask)):
                    lengths[row, places[-1]], vectors[row, places[-1]] = int(places[-1] - places[0] + 1), known[text]
        return lengths, vectors
