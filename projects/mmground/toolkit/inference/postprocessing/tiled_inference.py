"""Tiled inference: running a model on the whole image and on each of its tiles, and merging the predictions.

No tile can tell places, ordinals, comparisons of size or counts. Such words are resolved in the whole image.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import product

import numpy as np

from mmground.errors import GroundingError, warn
from mmground.formats.predictions import Predictions
from mmground.spans import Span, phrase_text, plain_text, text_parts
from mmground.toolkit.inference.postprocessing.merging import phrase_ends, rescored, rows_of_phrases
from mmground.toolkit.inference.postprocessing.tile_merger import TileMerger, windows
from mmground.toolkit.inference.prompts import Forward
from mmground.toolkit.inference.requests import Photo, Request
from mmground.toolkit.inference.results import Result

_COMPARED = r"(?:high|low|near|clos|f[au]rth|larg|bigg|small|tall|short|long|wid|narrow|tini|thinn|thick)"
_SIDES = r"left|right|top|bottom|middle|cent(?:er|re)|upper|lower|front|back|rear"
_PLACES = (
    rf"{_SIDES}|central|corner|edge|side|(?:fore|back)ground|far|{_COMPARED}er"
    r"|first|second|third|(?:four|fif|six|seven|eigh|nin|ten)th|\d+(?:st|nd|rd|th)|last|main"
)
# "Front door" and "small vehicle" are kinds of object. "The front car" and "the small vehicle" single one out.
_IN_A_CLASS = (
    rf"(?:{_SIDES}|fore|inner|outer)[ -]?most|{_COMPARED}est|(?:the|on|at|in|to|from) (?:very )?(?:{_PLACES})"
    r"|(?:left|right) of|the (?:big|large|huge|small|little|tiny|tall|short|long)"
)
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNTS = {word: count for count, name in enumerate(_NUMBERS, 1) for word in (name, str(count))} | {"both": 2}
_COUNTED = re.compile(r"(?:the )?(\w+) (?!(?:or|to|of|way|hundred|thousand|dozen|years?)\b)(?!.*\bof\b).*?(\w+)")
_PLURAL = re.compile(r".*([^su]s|men|people|children|feet|teeth|geese|mice|sheep|deer|fish)")


def run_tiles(
    forward: Forward, requests: list[Request], side: int, at_once: int, chooses_one: bool, tuned: Collection[str] = ()
) -> list[Result]:
    """The results of one image's requests. Only a batch of `at_once` tiles is in memory beside the image.

    Words about the whole image run without tiles, unless they are one of the model's `tuned` prompts.
    """
    photo = requests[0].photo
    height, width = photo.rgb.shape[:2]
    if not (parts := windows(width, height, side, photo.name)):
        return forward(requests)
    if any("candidates" in request.metainfo for request in requests):
        raise GroundingError("candidates are chosen in the whole image, so they take no tiles")
    results = forward(requests)
    spans = {row: found for row, request in enumerate(requests) if (found := tiled_parts(request, tuned))}
    mergers = {row: TileMerger(results[row].predictions, width, height) for row in spans}
    step = max(at_once // len(requests), 1)
    for start in range(0, len(parts), step) if mergers else ():
        batch = parts[start : start + step]
        tiles = [Photo(photo.rgb[top:bottom, left:right]) for left, top, right, bottom in batch]
        of_tiles = forward([replace(requests[row], photo=tile) for tile in tiles for row in mergers])
        for (window, row), result in zip(product(batch, mergers), of_tiles, strict=True):
            mergers[row].add(window, within(result.predictions, spans[row]))
    for row, merger in mergers.items():
        merged = with_counts(requests[row], merger.merged(chooses_one))
        results[row] = replace(results[row], predictions=merged, tile=side)
    return results


def _plain(words: str) -> str:
    return " ".join(plain_text(words).lower().split())


def stated_count(phrase: str) -> int | None:
    """The number in "two cats", but not in "two pairs of shoes" or "a two storey house"."""
    match = _COUNTED.fullmatch(_plain(phrase))
    count = match and _COUNTS.get(match[1])
    return count if match and count and (count > 1) == bool(_PLURAL.fullmatch(match[2])) else None


def needs_whole_image(words: str, is_class: bool = False) -> bool:
    """Whether a text, or a class's prompt, has a place, an ordinal or a comparison of sizes."""
    pattern = _IN_A_CLASS if is_class else f"{_IN_A_CLASS}|{_PLACES}"
    return bool(re.search(rf"\b(?:{pattern})\b", _plain(words)))


def tiled_parts(request: Request, tuned: Collection[str]) -> list[Span]:
    """The classes of a request, or the sentences and list items of its text, that may run in tiles.

    A `tuned` prompt means what its boxes showed, whatever its words.
    """
    if prompts := request.class_prompts:
        parts = {(spans[0][0], spans[-1][1]): prompt for spans, prompt in zip(request.phrases, prompts, strict=True)}
    else:
        parts = {(start, end): request.text[start:end] for start, end in text_parts(request.text)}
    placed = {words for words in parts.values() if words not in tuned and needs_whole_image(words, bool(prompts))}
    for words in sorted(placed):
        warn(f"{words[:60]!r} is about a place or a rank in the whole image, so it runs without tiles")
    return [span for span, words in parts.items() if words not in placed]


def within(predictions: Predictions, parts: list[Span]) -> Predictions:
    """The boxes whose phrases end in one of these parts of the text, or at the stop behind it."""
    ends, (starts, stops) = np.array(phrase_ends(predictions), int), np.transpose(parts)
    before = np.searchsorted(starts, ends) - 1
    return predictions.take((before >= 0) & (ends <= stops[before] + 1))


def with_counts(request: Request, predictions: Predictions) -> Predictions:
    """Merged tiles in which "two boats" keeps two boxes of the image, and not two of each tile."""
    factors, spans = np.ones(len(predictions.scores)), predictions.spans or ()
    for rows in () if request.class_prompts else rows_of_phrases(predictions):
        if count := stated_count(phrase_text(request.text, spans[rows[0]])):
            factors[rows[count:]] = 0.1
    return rescored(predictions, factors)
