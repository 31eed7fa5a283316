"""Refusing a text that the model cannot read: it would get boxes all the same, and they would mean nothing."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import regex

from mmground.errors import GroundingError
from mmground.spans import plain_text
from mmground.toolkit.inference.requests import Request

_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_NOT_LATIN = regex.compile(r"[\p{L}--\p{Latin}]", regex.V1)
# A lone letter of an alphabet is a symbol, as in "5 μm". A lone ideograph or syllable (Lo) is a word.
_NOT_LATIN_WORD = regex.compile(r"(?:[\p{L}--\p{Latin}]\p{M}*){2,}|[\p{Lo}--\p{Latin}]", regex.V1)
# The share of a vocabulary that is in other scripts: at most 4.4% in BERT and RoBERTa, whose vocabularies hold the
# bare letters, against 41% in multilingual BERT and 54% in XLM-R.
_MULTILINGUAL_SHARE = 0.1


class LanguageCheck:
    """Tells from the vocabulary of a `tokenizers.Tokenizer` which texts its model cannot read.

    Args:
        classes: Those that the model was fine-tuned on, with their prompts. It has learned these in any script.
    """

    def __init__(self, tokenizer: Any, classes: Mapping[str, str] | None = None) -> None:
        self.tokenizer, self.learned = tokenizer, set((classes or {}).values())
        self._fault = lru_cache(maxsize=8192)(self._find_fault)

    def __call__(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.class_prompts:
                self.check_classes(request.class_prompts)
            else:
                self.check_texts([request.text])

    def check_texts(self, texts: Iterable[str]) -> None:
        for text in texts:
            if fault := self._fault(text):
                raise GroundingError(f"cannot answer the text {text[:60]!r}: {fault}")

    def check_classes(self, prompts: Iterable[str]) -> None:
        for prompt in prompts:
            if prompt not in self.learned and (fault := self._fault(prompt)):
                raise GroundingError(
                    f"cannot find the class {prompt[:60]!r}: {fault}; to keep a name and ask for other words, "
                    "write NAME=PROMPT"
                )

    @cached_property
    def _is_multilingual(self) -> bool:
        tokens = self.tokenizer.decode_batch([[number] for number in range(self.tokenizer.get_vocab_size())])
        return sum(bool(_NOT_LATIN.search(token)) for token in tokens) >= _MULTILINGUAL_SHARE * len(tokens)

    def _find_fault(self, text: str) -> str | None:
        words = _WORD.findall(plain_text(text))  # emoji and punctuation beside them do no harm
        if not words:
            return "it holds no word"
        foreign = [word for word in words if _NOT_LATIN_WORD.search(word)]
        if (foreign or all(map(_NOT_LATIN.fullmatch, words))) and not self._is_multilingual:
            return f"the model reads only English, and {(foreign or words)[0][:30]!r} is in another script"
        tokens = self.tokenizer.encode(" ".join(words), add_special_tokens=False)
        unknown = self.tokenizer.token_to_id(getattr(self.tokenizer.model, "unk_token", None) or "<unk>")
        lost = sum(end - start for id_, (start, end) in zip(tokens.ids, tokens.offsets, strict=True) if id_ == unknown)
        return "most of it is outside the model's vocabulary" if lost > sum(map(len, words)) / 2 else None
