"""Phrase IoU for many phrases of one caption, with each phrase as a set of words."""

import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from mmground.errors import GroundingError
from mmground.formats.fields import as_integer
from mmground.spans import Phrase, merge_spans, words

WordSet = tuple[tuple[int, int], ...]  # half-open runs of word numbers, in order, that do not touch


class Caption:
    """A caption split into words, which turns character spans into sets of words."""

    def __init__(self, text: str) -> None:
        units = words(text)
        self._length = len(text)
        self._starts, self._ends = [start for start, _ in units], [end for _, end in units]
        self._known: dict[tuple[int, int], WordSet] = {}
        self.all_words: WordSet = ((0, len(units)),) if units else ()

    def word_sets(self, phrases: Sequence[Phrase]) -> list[WordSet]:
        """The words of each phrase. A phrase may be empty, but its spans must lie in the caption."""
        known, word_sets = self._known, []
        try:
            for phrase in phrases:
                touched: WordSet = ()
                for start, end in phrase:
                    touched += known.get((start, end)) or self._span_words(start, end)
                word_sets.append(touched if len(touched) < 2 else tuple(merge_spans(touched)))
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
        touched = self._known[start, end] = ((first, last),) if start < end and first < last else ()
        return touched


def word_iou(first: Sequence[WordSet], second: Sequence[WordSet]) -> np.ndarray:
    """(N, P): the words that two phrases share, over the words of either. An empty phrase gives 0."""
    row_of = {a: row for row, a in enumerate(dict.fromkeys(first))}
    if not row_of or not second:
        return np.zeros((len(first), len(second)))
    (ours, our_starts, our_sizes), (theirs, their_starts, their_sizes) = _runs(list(row_of)), _runs(second)
    shared = np.maximum(np.minimum(ours[:, 1, None], theirs[:, 1]) - np.maximum(ours[:, 0, None], theirs[:, 0]), 0)
    if len(theirs) > len(second):
        shared = np.add.reduceat(shared, their_starts, 1)
    if len(ours) > len(row_of):
        shared = np.add.reduceat(shared, our_starts, 0)
    table = shared / np.maximum(our_sizes[:, None] + their_sizes - shared, 1)
    return table.take([row_of[a] for a in first], 0)


def _runs(word_sets: Sequence[WordSet]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (R, 2) runs, where each phrase's runs start, and its number of words. An empty phrase has an empty run."""
    runs = np.array([run for each in word_sets for run in each or ((0, 0),)], np.int32)
    starts = np.cumsum([0, *(len(each) or 1 for each in word_sets[:-1])])
    return runs, starts, np.add.reduceat(runs[:, 1] - runs[:, 0], starts)
