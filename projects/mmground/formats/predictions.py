"""The predictions format: one JSON object a line, with a sample's `id` and its `predictions`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.formats import fields, rle
from mmground.formats.limits import MAX_COORDINATE, MAX_PREDICTIONS, check_limit
from mmground.formats.text_files import json_lines, write_json_lines
from mmground.spans import Phrase, phrase_text, same_words
from mmground.utils.files import PathLike, os_to_text


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a model says about one sample, in any order.

    Attributes:
        boxes: (N, 4) xyxy in original pixels.
        scores: (N,).
        spans: The phrase of each prediction, if the model gives one.
        phrase_scores: (N, P), how well each prediction fits each phrase of the sample.
        labels: (N,), the one phrase of the sample that each prediction answers; read only without the two above.
        uses_given_phrases: The model was told the sample's phrases, so it did not extract them.
        stated: The `text`, `image` and `phrases` that a file gave, by which `check_belongs` knows its sample; and
            the model's `threshold` and `class_thresholds`, or why the sample was `skipped`.
        masks: Each prediction's mask as COCO's compressed RLE, or None for one that has none.
        track_ids: (N,), of a video's frame whose things were tracked.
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

    def __post_init__(self) -> None:
        check_limit(len(self.scores), MAX_PREDICTIONS, "predictions for a sample")
        for name in ("boxes", "spans", "phrase_scores", "labels", "masks", "track_ids"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.scores):
                raise GroundingError(f"there are {len(self.scores)} scores but {len(values)} {name}")
        for name, values in (("box", self.boxes), ("score", self.scores), ("phrase_scores", self.phrase_scores)):
            if values is not None and not np.isfinite(values).all():
                row = np.argwhere(~np.isfinite(values))[0, 0]
                raise GroundingError(f"the {name} of prediction {row} is NaN, null or infinite: {values[row].tolist()}")
        _check_boxes(self.boxes)

    def check_belongs(self, text: str, image: str) -> None:
        """Refuse predictions that say they are for another sample, as after the lines of data without ids moved."""
        stated, faults = self.stated, []
        if not same_words(stated.get("text", text), text):
            faults.append(f"the text {stated['text']!r}, and the sample has {text!r}")
        names = [PureWindowsPath(os_to_text(path)).stem for path in (stated.get("image", image), image)]
        if names[0] != names[1]:
            faults.append(f"the image {stated['image']!r}, and the sample has {image!r}")
        for phrase, spans in {
            str(p): s for p, s in zip(stated.get("phrases", ()), self.spans or (), strict=False) if p
        }.items():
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
                track_ids=instances.get("track_ids"),
            )


def to_array(values: Any) -> np.ndarray:
    """A float64 copy of a tensor, a box type of mmdet, an array or a list."""
    values = getattr(values, "tensor", values)
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    return np.array(values, np.float64)


def _check_boxes(boxes: np.ndarray) -> None:
    """Refuse boxes that are not xyxy, which would otherwise just score badly."""
    is_inverted, is_huge = boxes[:, 2:] < boxes[:, :2], np.abs(boxes) > MAX_COORDINATE
    for is_bad, cause in ((is_inverted, "is inverted; boxes are [x1, y1, x2, y2]"), (is_huge, "is too large")):
        if is_bad.any():
            row = np.argwhere(is_bad)[0, 0]
            raise GroundingError(f"the box of prediction {row}, {boxes[row].tolist()}, {cause}")


def read_predictions(path: PathLike) -> Iterator[tuple[str, Predictions]]:
    """Each line's predictions, after the name of its place. One line is in memory at a time."""
    for where, line in json_lines(Path(path)):
        with fields.located(where):
            sample_id = fields.as_id(fields.required(line, "id"), '"id"')
        with fields.located(f"{where}: sample {sample_id!r}"):
            predictions = _from_line(sample_id, line)
        yield where, predictions


def _from_line(sample_id: int | str, line: Mapping[str, Any]) -> Predictions:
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
        raise GroundingError('each of "predictions" must be an object with "box" and "score"')
    boxes = _numbers(items, "box", "four numbers [x1, y1, x2, y2]", 2)
    if boxes.shape[1] != 4:
        raise fields.wrong('"box"', "four numbers [x1, y1, x2, y2]", items[0]["box"])
    keys = set().union(*items)
    return Predictions(
        sample_id,
        boxes,
        _numbers(items, "score", "a number", 1),
        _column(items, "spans") if "spans" in keys else None,
        _numbers(items, "phrase_scores", "a number for each phrase of the sample", 2)
        if "phrase_scores" in keys
        else None,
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
        if (values := np.array(column, np.float64)).ndim == dimensions:
            return values
    except (TypeError, ValueError, OverflowError):
        pass
    raise GroundingError(f'the "{key}" of every prediction must be {expected}')


def to_line(predictions: Predictions, text: str | None = None, least: float = -np.inf) -> dict[str, Any]:
    """A line of the format, best first, from the `least` score up. With the caption, each shows its `phrase` too."""
    order, items = np.argsort(-predictions.scores, kind="stable"), []
    rows = order[predictions.scores[order] >= least]
    boxes, scores = predictions.boxes[rows].tolist(), predictions.scores[rows].tolist()
    for row, box, score in zip(rows.tolist(), boxes, scores, strict=True):
        item = {"box": box, "score": score}
        if predictions.spans is not None:
            item["spans"] = [[int(start), int(end)] for start, end in predictions.spans[row]]
            if text is not None:
                item["phrase"] = phrase_text(text, item["spans"])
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
