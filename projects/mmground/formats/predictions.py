"""The predictions format: one JSON object a line, with a sample's `id` and its `predictions`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mmground.errors import GroundingError, counted
from mmground.formats import fields, rle
from mmground.formats.limits import MAX_COORDINATE, MAX_PREDICTIONS, check_limit
from mmground.formats.text_files import json_lines, write_json_lines
from mmground.spans import Phrase, phrase_text, same_words
from mmground.utils.files import PathLike, os_to_text

_PER_BOX = ("boxes", "scores", "spans", "phrase_scores", "labels", "masks", "track_ids", "is_subject")
BOX_KEYS = ("box_scale", "box_order")  # of a line whose boxes are not xyxy pixels


class BadBox(GroundingError):
    """A predicted box is not four usable numbers."""


class InvertedBox(BadBox):
    """A predicted box ends before it starts."""


@dataclass(frozen=True, eq=False)
class Predictions:
    """The N boxes that a model predicts for one sample. Decoding, post-processing, drawing and scoring all use this.

    Attributes:
        boxes: (N, 4) xyxy in original pixels. Straight from `decode`, they are fractions of the network's input.
        scores: (N,).
        spans: The phrase of each prediction, if the model gives one.
        phrase_scores: (N, P), how well each prediction fits each phrase of the sample.
        labels: (N,), the one phrase of the sample that each prediction answers; read only without the two above.
        uses_given_phrases: The model was told the sample's phrases, so it did not extract them.
        stated: The `text`, `image` and `phrases` that a file gave, by which `check_belongs` knows its sample; and
            the model's `threshold` and `class_thresholds`, or why the sample was `skipped`. A language model's line
            may also have `BOX_KEYS`, its response's `labels`, and the `problem` that cost it boxes.
        masks: Each prediction's mask as COCO's compressed RLE, or None for one that has none.
        track_ids: (N,), of a video's frame whose objects were tracked.
        extras: Further values for each box, such as ReSC's heat maps. They are never written to a file.
        is_subject: (N,), of a model that tells what a text is about from the other things that it names.
    """

    id: int | str
    boxes: np.ndarray
    scores: np.ndarray
    spans: Sequence[Phrase] | None = None
    phrase_scores: np.ndarray | None = None
    labels: np.ndarray | None = None
    uses_given_phrases: bool = False
    stated: Mapping[str, Any] = field(default_factory=dict)
    masks: Sequence[rle.Rle | None] | None = None
    track_ids: Sequence[int] | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    is_subject: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_limit(len(self.scores), MAX_PREDICTIONS, "predictions for a sample")
        for name in _PER_BOX:
            if (values := getattr(self, name)) is not None and len(values) != len(self.scores):
                raise GroundingError(f"there are {counted(len(self.scores), 'score')} but {len(values)} {name}")
        for name, values in (("box", self.boxes), ("score", self.scores), ("phrase_scores", self.phrase_scores)):
            if values is not None and not np.isfinite(values).all():
                row = np.argwhere(~np.isfinite(values))[0, 0]
                error = BadBox if name == "box" else GroundingError
                raise error(f"the {name} of prediction {row} is NaN, null or infinite: {values[row].tolist()}")
        _check_boxes(self.boxes)

    @property
    def is_miss(self) -> bool:
        """Whether the model failed on the sample. That is wrong even where no box would be right."""
        return "skipped" in self.stated or self.stated.get("problem") in ("unreadable", "inverted")

    def take(self, rows: Any) -> "Predictions":
        """The predictions with these indices, or those where a mask is True."""
        rows = np.arange(len(self.scores))[rows]
        extras = {name: _take(values, rows) for name, values in self.extras.items()}
        return replace(self, **{name: _take(getattr(self, name), rows) for name in _PER_BOX}, extras=extras)

    def reaching(self, threshold: float | np.ndarray) -> "Predictions":
        """The predictions that score at least the threshold, which is one number or one for each box."""
        return self.take(self.scores.astype(np.float64) >= threshold)

    def best_first(self) -> "Predictions":
        return self.take(np.argsort(-self.scores, kind="stable"))

    def joined(self, *others: "Predictions", best_first: bool = False) -> "Predictions":
        """These predictions and others with the same fields, up to `MAX_PREDICTIONS`."""
        parts = (self, *others)
        scores = np.concatenate([part.scores for part in parts])
        rows = (np.argsort(-scores, kind="stable") if best_first else np.arange(len(scores)))[:MAX_PREDICTIONS]
        extras = {name: _join([part.extras[name] for part in parts], rows) for name in self.extras}
        columns = {name: _join([getattr(part, name) for part in parts], rows) for name in _PER_BOX}
        return replace(self, **columns, extras=extras)

    def phrases(self, text: str) -> list[str]:
        """The words of each prediction, which for a class list are its class's name."""
        return [phrase_text(text, spans) for spans in self.spans or ()]

    def with_spans(self, phrases: Sequence[Phrase]) -> "Predictions":
        """Predictions that have spans. mmdet's own models give only `labels`, which count the sample's `phrases`."""
        if self.spans is not None:
            return self
        has_labels = self.labels is not None and len(phrases) > 1
        labels: Any = self.labels if has_labels else [0] * len(self.scores)
        return replace(self, spans=[phrases[label] for label in labels], uses_given_phrases=True)

    def check_belongs(self, text: str, image: str) -> None:
        """Refuse predictions that say they are for another sample, as after the lines of data without ids moved."""
        stated, faults = self.stated, []
        if "text" in stated and not same_words(stated["text"], text):
            faults.append(f"the text {stated['text']!r}, and the sample has {text!r}")
        if "image" in stated and len({PureWindowsPath(os_to_text(path)).stem for path in (stated["image"], image)}) > 1:
            faults.append(f"the image {stated['image']!r}, and the sample has {image!r}")
        named = {str(p): s for p, s in zip(stated.get("phrases", ()), self.spans or (), strict=False) if p}
        for phrase, spans in named.items():
            if not faults and not same_words(phrase, held := phrase_text(text, fields.as_spans(spans, '"spans"'))):
                faults.append(f"the phrase {phrase!r}, and the sample's caption has {held!r} there")
        if faults:
            raise GroundingError(f"the predictions are for {faults[0]}; were the data's lines changed or reordered?")

    @classmethod
    def from_instances(cls, sample_id: int | str, instances: Any, uses_given_phrases: bool = False) -> "Predictions":
        """From a sample's `pred_instances`, as `InstanceData` or as a dict. Its `masks` are a list of RLEs."""
        spans, phrase_scores, labels, masks = map(instances.get, ("spans", "phrase_scores", "labels", "masks"))
        with fields.located(f"sample {sample_id!r}"):
            for key in ("bboxes", "scores"):
                if instances.get(key) is None:
                    raise GroundingError(f"pred_instances has no `{key}`")
            return cls(
                sample_id,
                to_array(instances.get("bboxes")).reshape(-1, 4),
                to_array(instances.get("scores")),
                spans.tolist() if hasattr(spans, "tolist") else spans,
                None if phrase_scores is None else to_array(phrase_scores),
                None if labels is None else to_array(labels).astype(np.int64),
                uses_given_phrases,
                masks=masks if isinstance(masks, list) else None,
                is_subject=None if (marks := instances.get("is_subject")) is None else to_array(marks) > 0,
            )


def _take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, (list, tuple)):
        return [values[row] for row in rows.tolist()]
    return None if values is None else values[rows]


def _join(parts: Sequence[Any], rows: np.ndarray) -> Any:
    if isinstance(parts[0], (list, tuple)):
        return _take([value for part in parts for value in part], rows)
    return None if parts[0] is None else np.concatenate(parts)[rows]


def to_array(values: Any) -> np.ndarray:
    """A float64 copy of a tensor, a box type of mmdet, an array or a list."""
    values = getattr(values, "tensor", values)
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    return np.array(values, np.float64)


def _check_boxes(boxes: np.ndarray) -> None:
    """Refuse boxes that are not xyxy, which would otherwise just score badly."""
    for is_bad, error, cause in (
        (boxes[:, 2:] < boxes[:, :2], InvertedBox, "is inverted; boxes are [x1, y1, x2, y2]"),
        (np.abs(boxes) > MAX_COORDINATE, BadBox, "is too large"),
    ):
        if is_bad.any():
            row = np.argwhere(is_bad)[0, 0]
            raise error(f"the box of prediction {row}, {boxes[row].tolist()}, {cause}")


def identified_lines(path: PathLike) -> Iterator[tuple[str, int | str, dict[str, Any]]]:
    """Each line's place, its sample's id, and the line. One line is in memory at a time."""
    for where, line in json_lines(Path(path)):
        with fields.located(where):
            sample_id = fields.as_id(fields.required(line, "id"), '"id"')
        yield where, sample_id, line


def read_predictions(path: PathLike) -> Iterator[tuple[str, Predictions]]:
    """Each line's place and predictions, of a file that holds xyxy boxes in pixels."""
    for where, sample_id, line in identified_lines(path):
        with fields.located(f"{where}: sample {sample_id!r}"):
            if raw := line.keys() & (BOX_KEYS if "predictions" in line else {"response"}):
                raise GroundingError(f'only eval and browse read "{min(raw)}"; give "predictions" in xyxy pixels here')
            predictions = from_line(sample_id, line)
        yield where, predictions


def from_line(sample_id: int | str, line: Mapping[str, Any]) -> Predictions:
    """The reverse of `to_line`, for a line that may come from anywhere."""
    items = fields.as_list(fields.required(line, "predictions"), '"predictions"')
    check_limit(len(items), MAX_PREDICTIONS, "predictions for a sample")
    given = fields.as_flag(line.get("uses_given_phrases"), '"uses_given_phrases"')
    stated: dict[str, Any] = {key: line[key] for key in ("text", "image", "skipped") if isinstance(line.get(key), str)}
    if line.get("threshold") is not None:
        stated["threshold"] = fields.as_number(line["threshold"], '"threshold"')
        if not isinstance(named := line.get("class_thresholds", {}), dict):
            raise fields.wrong('"class_thresholds"', "an object of names and scores", named)
        stated["class_thresholds"] = {name: fields.as_number(named[name], f"{name!r}'s threshold") for name in named}
    if not items:
        return Predictions(sample_id, np.zeros((0, 4)), np.zeros(0), [], uses_given_phrases=given, stated=stated)
    if set(map(type, items)) != {dict}:
        raise GroundingError('each of "predictions" must be an object with a "box"')
    keys = set().union(*items)
    is_scored = "score" in keys or float in map(type, items[0].values())  # which is a score under another name
    return Predictions(
        sample_id,
        _numbers(items, "box", "four numbers [x1, y1, x2, y2]", 2),
        _numbers(items, "score", "a number", 1) if is_scored else np.ones(len(items)),
        _column(items, "spans") if "spans" in keys else None,
        _numbers(items, "phrase_scores", "a number for each phrase", 2) if "phrase_scores" in keys else None,
        uses_given_phrases=given,
        stated={**stated, "phrases": [item.get("phrase") for item in items]} if "phrase" in keys else stated,
        masks=[_mask(item, row) for row, item in enumerate(items)] if "mask" in keys else None,
    )


def _mask(item: Mapping[str, Any], row: int) -> rle.Rle | None:
    if (mask := item.get("mask")) is not None:
        with fields.located(f"prediction {row}"):
            rle.run_lengths(mask)
    return mask


def _column(items: Sequence[dict[str, Any]], key: str) -> list[Any]:
    try:
        return [item[key] for item in items]
    except KeyError:
        row = next(row for row, item in enumerate(items) if key not in item)
        raise GroundingError(f'prediction {row} has no "{key}"') from None


def _numbers(items: Sequence[dict[str, Any]], key: str, expected: str, dimensions: int) -> np.ndarray:
    column = _column(items, key)
    try:
        if (values := np.array(column, np.float64)).ndim == dimensions and (key != "box" or values.shape[1] == 4):
            return values
    except (TypeError, ValueError, OverflowError):
        pass
    raise (BadBox if key == "box" else GroundingError)(f'the "{key}" of every prediction must be {expected}')


def to_line(predictions: Predictions, text: str | None = None) -> dict[str, Any]:
    """A line of the format, best first. With the caption, each prediction shows its `phrase` too."""
    predictions, items = predictions.best_first(), []
    for row, (box, score) in enumerate(zip(predictions.boxes.tolist(), predictions.scores.tolist(), strict=True)):
        item = {"box": box, "score": score}
        if predictions.spans is not None:
            item["spans"] = [[int(start), int(end)] for start, end in predictions.spans[row]]
            if text is not None:
                item["phrase"] = phrase_text(text, item["spans"])
        if predictions.is_subject is not None:
            item["subject"] = bool(predictions.is_subject[row])
        if predictions.phrase_scores is not None:
            item["phrase_scores"] = predictions.phrase_scores[row].tolist()
        if predictions.masks is not None and predictions.masks[row] is not None:
            item["mask"] = predictions.masks[row]
        if predictions.track_ids is not None:
            item["track_id"] = int(predictions.track_ids[row])
        items.append(item)
    flag = {"uses_given_phrases": True} if predictions.uses_given_phrases else {}
    return {"id": predictions.id, **flag, "predictions": items}


def write_predictions(path: PathLike, lines: Iterable[Predictions | dict[str, Any]]) -> None:
    """Write `Predictions`, or results of `to_line`. An existing file stays until the new one is complete."""
    write_json_lines(Path(path), (to_line(line) if isinstance(line, Predictions) else line for line in lines))
