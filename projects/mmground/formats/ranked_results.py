"""The result files of MDETR and GLIP: for each caption, a ranked list of boxes for each phrase that has a box."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.formats import fields
from mmground.formats.limits import MAX_PHRASES, MAX_PREDICTIONS, check_limit
from mmground.formats.recognise import head_of
from mmground.formats.text_files import json_document


def is_ranked_results(path: Path) -> bool:
    return head_of(path).startswith(b"[")


def read_rankings(path: Path) -> Iterator[tuple[str, int | str, int | str, list[np.ndarray]]]:
    """Each entry's place, image id, sentence id and boxes. Their order is the ranking, whatever `scores` say."""
    for position, entry in enumerate(json_document(path)):
        where = f"{path}, entry {position}"
        with fields.located(where):
            if isinstance(entry, dict) and "predictions" in entry:
                raise GroundingError("the predictions format has one object a line, with no list around them")
            image, sentence = (fields.as_id(fields.required(entry, key), key) for key in ("image_id", "sentence_id"))
        with fields.located(f"{where}: image {image!r}, sentence {sentence!r}"):
            lists = fields.as_list(fields.required(entry, "boxes"), '"boxes"')
            check_limit(len(lists), MAX_PHRASES, "phrases in a sample")
            for scores in fields.as_list(entry.get("scores") or [], '"scores"'):
                _finite(scores, '"scores"')
            rankings = [_boxes(boxes) for boxes in lists]
        yield where, image, sentence, rankings


def _boxes(value: Any) -> np.ndarray:
    check_limit(len(fields.as_list(value, "the boxes of a phrase")), MAX_PREDICTIONS, "predictions for a phrase")
    boxes = _finite(value, '"boxes"')
    if value and boxes.shape[1:] != (4,):
        raise fields.wrong("the boxes of a phrase", "a list of [x1, y1, x2, y2]", value)
    return boxes.reshape(-1, 4)


def _finite(value: Any, name: str) -> np.ndarray:
    try:
        numbers = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise fields.wrong(name, "lists of numbers", value) from None
    if not np.isfinite(numbers).all():
        raise GroundingError(f"{name} holds a NaN, a null or an infinity")
    return numbers
