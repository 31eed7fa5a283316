"""Rules that correct scores by what an English sentence says: counts ("two cats") and belongings ("with a bag").

The open model and tiled inference use them. They need no torch, since an export applies them too.
"""

import re
from itertools import pairwise

import numpy as np

from mmground.spans import plain_text

_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNTS = {word: count for count, name in enumerate(_NUMBERS, 1) for word in (name, str(count))} | {"both": 2}
_COUNTED = re.compile(r"(?:the )?(\w+) (?!(?:or|to|of|way|hundred|thousand|dozen|years?)\b)(?!.*\bof\b).*?(\w+)")
_PLURAL = re.compile(r".*([^su]s|men|people|children|feet|teeth|geese|mice|sheep|deer|fish)")
_LINK = re.compile(r"(?:(?:who|that) )?(?:is |are )?(?:with|wearing|holding|carrying|in|(without))(?: an?| the)?")
_LIKELY = 0.1  # of the best score of a phrase


def _plain(words: str) -> str:
    return " ".join(plain_text(words).lower().split())


def stated_count(phrase: str) -> int | None:
    """The number in "two cats", but not in "two pairs of shoes" or "a two storey house"."""
    match = _COUNTED.fullmatch(_plain(phrase))
    count = match and _COUNTS.get(match[1])
    return count if match and count and (count > 1) == bool(_PLURAL.fullmatch(match[2])) else None


def _counted(scores: np.ndarray, count: int) -> np.ndarray:
    """So many best boxes move towards the best score, and the others fall under any usual threshold."""
    is_counted = scores.argsort(kind="stable")[::-1].argsort() < count
    return np.where(is_counted, scores.max() * (scores / scores.max()) ** 0.25, 0.1 * scores)


def _owning(
    boxes: np.ndarray, scores: np.ndarray, belongings: np.ndarray, strengths: np.ndarray, lacks: bool
) -> np.ndarray:
    """Prefer the boxes that hold a likely one of the smaller `belongings`, or those that hold none."""
    sides = np.minimum(boxes[:, None, 2:], belongings[:, 2:]) - np.maximum(boxes[:, None, :2], belongings[:, :2])
    areas, belonging_areas = ((each[:, 2:] - each[:, :2]).prod(1).clip(min=1e-9) for each in (boxes, belongings))
    shares = sides.clip(min=0).prod(2) / belonging_areas * (belonging_areas < areas[:, None])
    fits = (shares * strengths).max(1) / strengths.max()
    best = fits[scores >= _LIKELY * scores.max()].max()
    if best < 0.3 or strengths.max() < 0.3:  # "a man in a boat", or an object that was not found
        return scores
    fits = (fits / best).clip(max=1)
    changed = scores * (0.05 + 0.95 * (1 - fits if lacks else fits) ** 2)
    return changed * min(scores.max() / changed.max(), 3 if lacks else np.inf)


def score_factors(
    boxes: np.ndarray, scores: np.ndarray, in_phrase: np.ndarray, offsets: np.ndarray, text: str
) -> np.ndarray:
    """(Q,) factors for one text's scores, by counts ("two cats") and by belongings ("the woman with the bag")."""
    ends = (in_phrase * offsets[:, 1]).max(1)
    changed, phrases = scores.copy(), []
    for end in np.unique(ends[(ends > 0) & (scores > 0)]):
        rows = np.flatnonzero((ends == end) & (scores > 0))
        phrases.append((offsets[in_phrase[rows[scores[rows].argmax()]], 0].min(), end, rows))
    for (_, end, rows), (start, _, belongings) in pairwise(phrases):
        if link := _LINK.fullmatch(_plain(text[end:start]).strip(" ,")):
            changed[rows] = _owning(boxes[rows], scores[rows], boxes[belongings], scores[belongings], bool(link[1]))
    for start, end, rows in phrases:
        if count := stated_count(text[start:end]):
            changed[rows] = _counted(changed[rows], count)
    return changed / scores.clip(min=1e-30)
