"""Phrase IoU for many phrases of one caption, with each phrase as a set of words."""

import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from mmground.errors import GroundingError
from mmground.formats.fields import as_integer
from mmground.spans import Phrase, words

WordSet = int  # bit n is set when the phrase touches word n


class Caption:
    def __init__(self, text: str) -> None:
        units = words(text)
        self._length = len(text)
        self._starts, self._ends = [start for start, _ in units], [end for _, end in units]
        self._known: dict[tuple[int, int], WordSet] = {}
        self.all_words: WordSet = (1 << len(units)) - 1

    def word_sets(self, phrases: Sequence[Phrase]) -> list[WordSet]:
        """The words of each phrase. A phrase may be empty, but its spans must lie in the caption."""
        known, word_sets = self._known, []
        try:
            for phrase in phrases:
                touched = 0
                for start, end in phrase:
                    touched |= known.get((start, end)) or self._span_words(start, end)
                word_sets.append(touched)
        except GroundingError:
            raise
        except (TypeError, ValueError):
            given = reprlib.repr(phrases[len(word_sets)])
            raise GroundingError(f"spans must be a list of [start, end] pairs, such as [[0, 8]], not {given}") from None
        return word_sets

    def _span_words(self, start: int, end: int) -> WordSet:
        if type(start) is not int or type(end) is not int:
            start, end = as_integer(start, "a span's start"), as_integer(end, "a span's end")
        if not 0 <= start <= end <= self._length:
            raise GroundingError(f"the span {[start, end]} is not within the caption of {self._length} characters")
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        touched = self._known[start, end] = (1 << last) - (1 << first) if start < end else 0
        return touched


def word_iou(first: Sequence[WordSet], second: Sequence[WordSet]) -> np.ndarray:
    """(N, P): the words that two phrases share, over the words of either. An empty phrase gives 0."""
    row_of = {a: row for row, a in enumerate(dict.fromkeys(first))}
    table = [(a & b).bit_count() / (a | b).bit_count() if a & b else 0.0 for a in row_of for b in second]
    return np.array(table).reshape(len(row_of), len(second)).take([row_of[a] for a in first], 0)
