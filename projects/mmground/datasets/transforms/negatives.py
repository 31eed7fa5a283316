"""Mixing phrases for absent objects into a caption, so that a model learns to give them no box."""

import itertools
import os
from collections import defaultdict
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmground.formats import read_records
from mmground.spans import phrase_text, shift_spans, words

_MODIFIER_STARTS = {
    *("about", "above", "at", "behind", "below", "beside", "by", "for", "from", "holding", "in", "near", "next"),
    *("of", "on", "that", "to", "under", "wearing", "which", "who", "with"),
}
_IRREGULAR = {"people": "person", "children": "child", "feet": "foot", "teeth": "tooth", "mice": "mouse"}
_ENDINGS = (("men", "man"), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("es", ""), ("s", ""))


def word_forms(word: str) -> set[str]:
    """An English word with the singulars that it could be the plural of."""
    singulars = {word.removesuffix(ending) + singular for ending, singular in _ENDINGS if word.endswith(ending)}
    return {word, _IRREGULAR.get(word, word), *singulars}


def _lower_words(text: str) -> list[str]:
    return [text[start:end].lower() for start, end in words(text) if text[start].isalnum()]


def head_words(phrase: str) -> set[str]:
    """The forms of each word that may be the phrase's head: the last one, and the last before each modifier."""
    pairs = itertools.pairwise([*_lower_words(phrase), "of"])
    return {form for word, following in pairs if following in _MODIFIER_STARTS for form in word_forms(word)}


@TRANSFORMS.register_module()
class AddNegativePhrases(BaseTransform):
    """Add phrases of other images to the caption, with probability `prob` and up to `max_phrases`.

    They become the sample's last phrases, without boxes. No head word of one occurs, in the singular or the plural,
    in any caption of this image. A synonym, or an object that no caption mentions, can still be in the picture.
    It changes `text`, `tokens_positive` and `phrase_types`.

    Args:
        source: Arguments of `read_records` for the training data, such as `dict(path="data/x", split="train")`.
        max_characters: A caption is not made longer than this.
    """

    changes_pixels = False

    def __init__(
        self, source: dict[str, Any], prob: float = 0.5, max_phrases: int = 2, max_characters: int = 400
    ) -> None:
        self.prob = prob
        self.max_phrases = max_phrases
        self.max_characters = max_characters
        captions = defaultdict(list)
        phrases: dict[str, None] = {}
        for record in read_records(**source):
            captions[os.path.basename(record["img_path"])].append(record["text"])
            for label in sorted({instance["bbox_label"] for instance in record["instances"]}):
                phrases[phrase_text(record["text"], record["tokens_positive"][label])] = None
        self.captions = {image: " ".join(texts) for image, texts in captions.items()}
        self.phrases = list(phrases)

    def draw(self, results: dict[str, Any]) -> list[str]:
        """Phrases that are absent from this sample's image, as far as its captions tell."""
        said = f"{results['text']} {self.captions.get(os.path.basename(results['img_path']), '')}"
        taken = {form for word in _lower_words(said) for form in word_forms(word)}
        wanted, room = np.random.randint(1, self.max_phrases + 1), self.max_characters - len(results["text"])
        chosen: list[str] = []
        for index in np.random.randint(len(self.phrases), size=20 * wanted):
            phrase = self.phrases[index]
            heads = head_words(phrase)
            if heads and heads.isdisjoint(taken) and len(phrase) + 3 <= room and len(chosen) < wanted:
                chosen.append(phrase)
                taken |= heads
                room -= len(phrase) + 3
        return chosen

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if not self.phrases or np.random.rand() >= self.prob:
            return results
        text, phrases = results["text"], list(results["tokens_positive"])
        negatives = self.draw(results)
        for negative in negatives:
            if np.random.rand() < 0.5:
                text = f"{negative} . {text}"
                phrases = [*(shift_spans(spans, len(negative) + 3) for spans in phrases), [(0, len(negative))]]
            else:
                text += " " if text.rstrip().endswith(".") else " . "
                phrases.append([(len(text), len(text) + len(negative))])
                text += negative
        results.update(text=text, tokens_positive=[[list(span) for span in spans] for spans in phrases])
        if "phrase_types" in results:
            results["phrase_types"] = [*results["phrase_types"], *([] for _ in negatives)]
        return results
