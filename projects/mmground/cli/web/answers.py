"""What the page shows for a question. The picture, the lines and the JSON hold the same boxes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmground.apis.detections import asked_names, shown_predictions
from mmground.apis.results import draw_answer
from mmground.errors import GroundingError
from mmground.formats.class_lists import parse_classes
from mmground.pictures import draw_rounds
from mmground.pictures.findings import rounds_of
from mmground.runtime.queries import Query, make_queries
from mmground.spans import Span, find_all
from mmground.steps.options import Steps

_ABOUT = (
    "A box is [x1, y1, x2, y2] in pixels from the top left corner of the photograph as a viewer shows it. A score is "
    "from 0 to 1. A span is the start and the end of a phrase in the text's characters, counted from 0."
)
_TOO_MANY_TOKENS = re.compile(r"has \d+ tokens, past the limit of \d+$")


@dataclass
class Shown:
    picture: np.ndarray
    lines: list[str]
    result: dict[str, Any]
    rounds: np.ndarray | None


def show(
    inferencer: Any, path: str, sentence: str, classes: str, phrases: str, threshold: float, steps: Steps | None = None
) -> Shown:
    """Ask for the classes where there are some, and else the sentence, with one phrase a line or none."""
    least = None if threshold == inferencer.score_threshold else threshold  # tuned classes then have their own
    try:
        ((query, sample),) = inferencer.answers([_query(path, sentence, classes, phrases)], steps or Steps(), least)
    except GroundingError as error:
        if not _TOO_MANY_TOKENS.search(str(error)):
            raise
        raise GroundingError(f"{'a class' if classes else 'the sentence'} is too long for this model") from None
    result = {"about": _ABOUT, **inferencer.postprocess(sample, least)}
    asked, result["predictions"] = asked_names(result), shown_predictions(result)
    result.pop("phrases", None)  # the model's boxes for other words are not shown
    found = {item["phrase"] for item in result["predictions"]}
    lines = [_line(item) for item in result["predictions"]]
    lines += [f"Not found: {name}" for name in dict.fromkeys(asked) if name not in found]
    rounds = draw_rounds(query.photo.rgb, rounds_of(sample)) if "word_attention" in sample.pred_instances else None
    picture = draw_answer(query.photo.rgb, sample, inferencer.thresholds_of(sample, least))
    return Shown(picture, lines or ["Nothing was found. A lower threshold shows less certain boxes."], result, rounds)


def _query(path: str, sentence: str, classes: str, phrases: str) -> Query:
    if classes:
        return next(make_queries(path, None, classes=parse_classes(classes)))
    given = [[span] for line in phrases.splitlines() if line.strip() for span in _places(sentence, line)]
    return next(make_queries(path, sentence, given))


def _places(sentence: str, phrase: str) -> list[Span]:
    try:
        return find_all(sentence, phrase)
    except GroundingError:
        raise GroundingError(f"the sentence does not hold the phrase {phrase!r}; change it under Phrases") from None


def _line(item: dict[str, Any]) -> str:
    return f"{item['score']:.2f}  {item['phrase']}  [{', '.join(f'{side:.0f}' for side in item['box'])}]"
