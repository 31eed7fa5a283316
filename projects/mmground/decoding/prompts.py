"""Splitting a sample into prompts: the texts that the network reads, each with the phrases that lie in it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from mmground.errors import GroundingError
from mmground.formats.class_lists import class_caption
from mmground.spans import Phrase, check_spans, given_phrases, list_items, phrase_text, snap_to_words


@dataclass(frozen=True)
class Reading:
    """How a network takes its texts. A model declares this, and an export stores it.

    Attributes:
        finds_phrases: It marks the words of each box. Otherwise each given phrase is a text, whose boxes are all its.
        splits_lists: Each item of a text such as "cat . red cup" is a text of its own.
        class_score: None runs each class by itself, so that its boxes depend on no other class. Otherwise classes
            share captions, and a class scores the sum or the largest of its tokens' probabilities.
        phrases_are_classes: Given phrases are always a class list.
        class_template: The words around a class's prompt.
        max_class_tokens: The longest prompt.
        ending: What a text must end with.
        max_boxes: How many of its best boxes a text keeps, unless it is a class.
    """

    finds_phrases: bool = True
    splits_lists: bool = False
    class_score: Literal["sum", "max"] | None = None
    phrases_are_classes: bool = False
    class_template: str = "{}"
    max_class_tokens: int | None = None
    ending: str = ""
    max_boxes: int | None = None


@dataclass(frozen=True)
class Prompt:
    """One text that the network reads for a sample. It takes one row of a batch."""

    text: str
    phrases: dict[int, Phrase]  # spans in `text`, by the index of the sample's phrase
    start: int = 0  # where `text` stands in the sample's, if it is a part of that
    is_class: bool = False  # its phrases are class names


def split_prompts(sample: Any, reading: Reading, count: Callable[[str], int], max_tokens: int) -> Sequence[Prompt]:
    """Split a sample into the texts that the network reads.

    Args:
        sample: A `DetDataSample` or a dict, with a `text` and perhaps `tokens_positive` and `class_prompts`.
        reading: The model's text settings.
        count, max_tokens: Counts the tokens of a text, special ones included; and the most that a prompt may have.

    Returns:
        One prompt for a sentence, and one for each item of a list or each class, unless `reading` says otherwise.
    """
    text, phrases = sample.get("text"), given_phrases(sample)
    if prompts := sample.get("class_prompts"):
        return _class_prompts(tuple(prompts), reading, count, max_tokens)
    if reading.phrases_are_classes:
        if not phrases:
            raise GroundingError("detection needs the class names as given phrases")
        return _class_prompts(tuple(phrase_text(text, spans) for spans in phrases), reading, count, max_tokens)
    for spans in phrases:
        check_spans(text, spans)
    if phrases and not reading.finds_phrases:
        names = [phrase_text(text, spans) for spans in phrases]
        return [Prompt(_ended(name, reading), {label: [(0, len(name))]}) for label, name in enumerate(names)]
    whole = [(0, len(text))] if reading.finds_phrases else snap_to_words(text, [(0, len(text))]) or [(0, 0)]
    parts = (reading.splits_lists and list_items(text)) or whole
    if len(parts) == 1 and len(phrases) > 1 and sample.get("custom_entities") and count(text) > max_tokens:
        names = [phrase_text(text, spans) for spans in phrases]  # too many classes for one caption
        captions = _class_prompts(tuple(names), Reading(class_score="sum", ending=reading.ending), count, max_tokens)
        parts = [(phrases[min(each.phrases)][0][0], phrases[max(each.phrases)][-1][1]) for each in captions]
    return [Prompt(_ended(text[start:end], reading), _within(phrases, start, end), start) for start, end in parts]


def _ended(text: str, reading: Reading) -> str:
    return text if text.rstrip().endswith(reading.ending) else text + reading.ending


def _within(phrases: Sequence[Phrase], first: int, last: int) -> dict[int, Phrase]:
    """What lies of each phrase between two characters, counted from the first."""
    cut = (
        [(max(a, first) - first, min(b, last) - first) for a, b in spans if a < last and first < b] for spans in phrases
    )
    return {label: spans for label, spans in enumerate(cut) if spans}


@lru_cache(maxsize=4)  # every image of a data set has the same classes
def _class_prompts(
    prompts: tuple[str, ...], reading: Reading, count: Callable[[str], int], max_tokens: int
) -> list[Prompt]:
    if limit := reading.max_class_tokens:
        for prompt in prompts:
            if (length := count(prompt) - count("")) > limit:
                raise GroundingError(f"the class {prompt!r} has {length} tokens, past the limit of {limit}")
    names = [reading.class_template.replace("{}", prompt) for prompt in prompts]

    def caption(first: int, stop: int) -> Prompt:
        text, phrases = class_caption(names[first:stop])
        return Prompt(text + reading.ending, dict(enumerate(phrases, first)), is_class=True)

    captions, first = [], 0
    while first < len(names):
        stops = range(first + 1, len(names) + 1 if reading.class_score else 0)
        fitting = bisect_right(stops, max_tokens, key=lambda stop: count(caption(first, stop).text))
        captions.append(caption(first, first + max(fitting, 1)))  # the tokenizer refuses a name that is too long
        first += len(captions[-1].phrases)
    return captions
