"""The text stage of a DQ-DETR over a frozen detector: find the phrases, and encode each as that detector reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dq_detr.targets import sample_token_masks
from mmground.errors import GroundingError
from mmground.models import TextFeatures, TextTokenizer
from mmground.models.joint_encoder import EncoderLayer
from mmground.models.layers import mlp, sine_code
from mmground.models.samples import given_phrases
from mmground.spans import phrase_text

CLASS_MARK = "="  # a text that starts with this token is one class name, to be taken as it stands
_SAME_WORDS = 0.98  # the cosine from which a phrase is a known class; rounding to 8 bits stays above it
ARTICLES = ("a", "an", "the")


@dataclass
class FoundPhrases:
    """The channels of `PhraseFinder`'s output. A phrase is kept at its last token."""

    tokens: Tensor  # (B, T, C)
    vectors: Tensor  # (B, T, D) for the frozen detector
    end_logits: Tensor  # (B, T) a phrase ends here
    link_logits: Tensor  # (B, T) the token is in one phrase with the token before it
    lengths: Tensor  # (B, T) how many tokens the phrase has; 0 where none ends
    is_class: Tensor  # (B, T) 1 throughout the text of a class

    def pack(self) -> Tensor:
        scalars = torch.stack([self.end_logits, self.link_logits, self.lengths, self.is_class], -1)
        return torch.cat([self.tokens, self.vectors, scalars], -1)

    @classmethod
    def unpack(cls, features: Tensor, embed_dims: int) -> "FoundPhrases":
        fixed = features.detach()
        logits, scalars = features[..., -4:-2].unbind(-1), fixed[..., -2:].unbind(-1)
        return cls(features[..., :embed_dims], fixed[..., embed_dims:-4], *logits, *scalars)


def span_masks(ends: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
    """(..., T): the tokens of the phrases with these last tokens and lengths. `like` is any (B, T) tensor."""
    back = ends[..., None] - torch.ones_like(like[0], dtype=torch.long).cumsum(0) + 1
    return (back >= 0) & (back < lengths[..., None].round())


@MODELS.register_module()
class PhraseFinder(nn.Module):
    """A `text_neck` that marks where phrases end and how far back they reach. It reads no label, so CMAP is fair.

    Args:
        phrase_encoder: The frozen detector's text half, such as `OwlPhraseEncoder`. The text must be in its tokens.
        place_words: Words that the frozen detector is not shown at the start of a phrase, as in "the left horse".
        least_probability: Of a phrase's end. A text's likeliest phrase is always kept.
        classes: The prompts of a `ClassAdapter`'s classes. A phrase's vector ends with a 1 for the one that it names.
    """

    spare_words: Tensor
    known: Tensor
    class_prefix = f"{CLASS_MARK} "

    def __init__(
        self,
        text_dims: int,
        phrase_encoder: dict[str, Any],
        embed_dims: int = 96,
        num_heads: int = 4,
        dropout: float = 0.1,
        place_words: Sequence[str] = (),
        least_probability: float = 0.1,
        classes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.phrase_encoder = MODELS.build(phrase_encoder)
        self.tokenizer = TextTokenizer(self.phrase_encoder.backend, 0, 2**31)
        self.embed_dims, self.least_probability = embed_dims, least_probability
        self.vector_settings = [phrase_encoder, sorted(place_words), *classes]  # what cached vectors depend on
        self.is_taught, self.max_class_tokens = False, self.phrase_encoder.max_tokens
        words = [self.tokenizer.backend.encode(word).ids[1:-1] for word in (*ARTICLES, CLASS_MARK, *place_words)]
        self.register_buffer("spare_words", pad_sequence(list(map(torch.tensor, words)), True, -1), persistent=False)
        (self.mark,) = words[len(ARTICLES)]

        width = text_dims + self.phrase_encoder.token_dims
        self.input = nn.Sequential(nn.Linear(width, embed_dims), nn.LayerNorm(embed_dims), nn.Dropout(dropout))
        self.local = nn.ModuleList(nn.Conv1d(embed_dims, embed_dims, 3, 1, step, step) for step in (1, 2, 4))
        self.context = EncoderLayer(embed_dims, num_heads, 2 * embed_dims, 0.0)
        self.boundaries = mlp(embed_dims, embed_dims, 2)
        self.register_buffer("known", torch.zeros(0, self.phrase_encoder.out_channels), persistent=False)
        if classes:
            own = self.vectors_of([self.class_text(prompt) for prompt in classes])
            self.known = torch.stack([own, self.vectors_of(classes)])  # as a class, and as a sentence's phrase
            first, second = divmod(int((own @ own.T).triu(1).argmax()), len(classes))
            if first != second and torch.allclose(own[first], own[second], atol=1e-4):
                raise GroundingError(
                    f"the classes {classes[first]!r} and {classes[second]!r} read alike; give one a prompt"
                )
        self.vector_dims = self.phrase_encoder.out_channels + len(classes)

    def class_text(self, prompt: str) -> str:
        """The text that asks for a class."""
        if (count := self.tokenizer.count(prompt) - 2) > (limit := self.max_class_tokens):
            raise GroundingError(f"the class {prompt!r} has {count} tokens, past the limit of {limit}")
        return self.class_prefix + prompt

    def forward(self, texts: TextFeatures) -> Tensor:
        """The channels of `FoundPhrases`."""
        ids, is_token, is_word = texts.ids, texts.is_token, texts.is_word
        assert ids is not None
        own = self.phrase_encoder.embed(ids)
        tokens = self.input(torch.cat([texts.features, F.layer_norm(own, (self.phrase_encoder.token_dims,))], -1))
        for convolution in self.local:
            tokens = tokens + convolution((tokens * is_token[..., None]).transpose(1, 2)).transpose(1, 2).relu()
        places = torch.ones_like(ids).cumsum(1) - 1
        position = sine_code(places[..., None] / 8, self.embed_dims, 100)
        tokens = self.context(tokens, position, is_token[:, None, None])
        end_logits, link_logits = self.boundaries(tokens).float().unbind(-1)

        is_class = ((ids[:, 1:2] == self.mark) & (is_word.sum(1, keepdim=True) > 1)).expand_as(ids)
        last = (places * is_word).amax(1, keepdim=True)
        ends = torch.where(is_class, 60.0 * (places == last) - 30, end_logits).masked_fill(~is_word, -1e4)
        is_end = (ends.sigmoid() >= self.least_probability) | (places == ends.argmax(1, keepdim=True))
        is_linked = torch.where(is_class, (places > 2).float(), (link_logits > 0).float()) * is_word.roll(1, 1) > 0
        first = ((places * ~is_linked)[:, None] * (places[:, None] <= places[..., None])).amax(2)
        lengths = (places - first + 1) * is_end
        vectors = tokens.new_zeros((*ids.shape, self.vector_dims), dtype=torch.float32)
        if not self.is_taught:
            rows, columns = is_end.nonzero().unbind(1)
            spans = span_masks(columns, lengths[rows, columns].float(), ids)
            vectors[rows, columns] = self.encode(ids[rows], spans & is_word[rows]).float()
            end_logits = ends.clamp(min=-30)
        return FoundPhrases(tokens, vectors, end_logits, link_logits, lengths.float(), is_class.float()).pack()

    def encode(self, ids: Tensor, in_phrase: Tensor) -> Tensor:
        """The vector of each row's phrase, without the articles and place words that it starts with."""
        words, width = self.spare_words, int(self.spare_words.shape[1])  # (W, pieces)
        windows = torch.stack([ids.roll(-step, 1) for step in range(width)], -1)[:, :, None]
        is_kept = (ids[:, 1:2, None] == self.mark) & (torch.arange(len(words), device=ids.device) > len(ARTICLES))
        starts = ((windows == words) | (words < 0)).all(-1) & ~is_kept  # (M, T, W)
        is_spare = torch.stack([(starts & (words[:, n] >= 0)).any(-1).roll(n, 1) for n in range(width)]).any(0)
        is_last = in_phrase.long().cumsum(1) == in_phrase.sum(1, keepdim=True)
        in_phrase = in_phrase & ((in_phrase & (is_last | ~is_spare)).long().cumsum(1) > 0)
        vectors = self.phrase_encoder(ids, in_phrase, ids[:, 1:2] == self.mark)
        if not len(self.known):
            return vectors
        likeness = (vectors[:, :-1].float() @ self.known[..., :-1].transpose(1, 2)).amax(0)
        is_named = (likeness == likeness.amax(1, keepdim=True)) & (likeness > _SAME_WORDS)
        return torch.cat([vectors.float(), is_named.float()], 1)

    def true_phrases(self, sample: DetDataSample) -> list[str]:
        """The texts whose `vectors_of` training needs for a sample."""
        if sample.get("class_prompts") or not given_phrases(sample):
            return [sample.text.lower()]
        return [phrase_text(sample.text, spans).lower() for spans in given_phrases(sample)]

    @torch.no_grad()
    def vectors_of(self, phrases: Sequence[str]) -> Tensor:
        tokens = self.tokenizer(phrases)
        return self.encode(tokens.ids.to(self.spare_words.device), tokens.is_word.to(self.spare_words.device))

    def teach(self, encode: Callable[[], Any], samples: Sequence[DetDataSample]) -> tuple[TextFeatures, list[int]]:
        """Run `encode`, a detector's `encode_texts`, with the samples' true phrases in place of the found ones."""
        self.is_taught = True
        try:
            texts, counts = encode()
        finally:
            self.is_taught = False
        phrases = [self.true_phrases(sample) for sample in samples]
        known = {key: row for s in samples if "stored_features" in s for key, row in s.stored_features.phrases.items()}
        if new := sorted({text for own in phrases for text in own} - known.keys()):
            known |= zip(new, self.vectors_of(new).cpu(), strict=True)
        lengths = np.zeros(texts.is_token.shape, np.float32)
        vectors = torch.zeros(*lengths.shape, self.vector_dims)
        for row, (sample, own) in enumerate(zip(samples, phrases, strict=True)):
            for mask, text in zip(sample_token_masks(sample, texts.offsets[row].numpy()), own, strict=True):
                if len(places := np.flatnonzero(mask)):
                    lengths[row, places[-1]], vectors[row, places[-1]] = places[-1] - places[0] + 1, known[text]
        found, device = FoundPhrases.unpack(texts.features, self.embed_dims), texts.features.device
        found = replace(found, vectors=vectors.to(device), lengths=torch.from_numpy(lengths).to(device))
        return replace(texts, features=found.pack()), counts
