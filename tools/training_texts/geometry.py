"""Which of several objects plainly has a place, or a relation to a landmark. Boxes are (N, 4) xyxy fractions."""

from collections.abc import Sequence

import numpy as np

SIDES, LEVELS = ("left", "right"), ("top", "bottom", "front", "back")
_OPPOSITE = {"left": "right", "top": "bottom", "back": "front", "small": "large", "short": "tall"}


def measure(boxes: np.ndarray, place: str) -> tuple[np.ndarray, float]:
    """How far each object has a place, and the least difference that people would notice."""
    if place in _OPPOSITE:
        values, margin = measure(boxes, _OPPOSITE[place])
        return -values, margin
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    size = np.log(sides.prod(1))
    return {
        "right": (centres[:, 0], 0.25 * sides[:, 0].mean()),
        "bottom": (centres[:, 1], 0.3 * sides[:, 1].mean()),
        "front": (boxes[:, 3] + 0.08 * size, 0.07),
        "large": (size, 0.3),
        "tall": (np.log(sides[:, 1]), 0.15),
        "main": (0.3 * size - np.abs(centres[:, 0] - 0.5), 0.2),
    }[place]


def _best(values: np.ndarray, margin: float) -> int | None:
    order = np.argsort(-values)
    return int(order[0]) if len(order) == 1 or values[order[0]] - values[order[1]] > margin else None


def placed(boxes: np.ndarray, places: Sequence[str]) -> int | None:
    """The object at one place, such as "left", or at two, such as "top" and "left"."""
    if len(boxes) == 1:
        return 0 if all(place in loose_places(boxes[0], boxes) for place in places) else None
    if places[0] in ("cut", "whole"):
        is_cut = ((boxes[:, [0, 2]] - 0.5) ** 2).max(1) > 0.49**2
        fits = np.flatnonzero(is_cut == (places[0] == "cut"))
        return int(fits[0]) if len(fits) == 1 else None
    total, fits = np.zeros(len(boxes)), np.ones(len(boxes), bool)
    for place in places:
        if place == "middle":
            values, margin = measure(boxes, "right")
            inside = (values > values.min() + margin) & (values < values.max() - margin)
            centre = (np.median(values) + 0.5) / 2 if inside.any() else 0.5
            fits &= inside if inside.any() else np.abs(values - 0.5) < 0.12
            total -= np.abs(values - centre) / margin
        else:
            values, margin = measure(boxes, place)
            total += values / margin
            fits &= values > values.min() + margin * (0.5 if len(places) > 1 else 0)
    best = _best(total, 1)
    return best if best is not None and fits[best] else None


def loose_places(box: np.ndarray, rivals: np.ndarray) -> list[str]:
    """The places that are true of an object, though they may not tell it from every rival."""
    (x, y), area = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).prod()
    nearness = measure(np.vstack([box, rivals]), "front")[0]
    tests = {
        "left": x < 0.42,
        "right": x > 0.58,
        "middle": abs(x - 0.5) < 0.13,
        "top": y < 0.33,
        "bottom": y > 0.7,
        "front": nearness[0] > nearness.max() - 0.03 and area > 0.06,
        "back": nearness[0] < nearness.max() - 0.15,
    }
    return [place for place, is_true in tests.items() if is_true]


def nth(boxes: np.ndarray, place: str, number: int) -> int | None:
    """The object that is so many from a side, counted from 0, where it stands apart from its neighbours."""
    values, margin = measure(boxes, place)
    order = np.argsort(-values)
    gaps = -np.diff(values[order])[: number + 1]
    return int(order[number]) if number < len(boxes) and (gaps > margin).all() else None


def related(boxes: np.ndarray, landmark: np.ndarray, relation: str) -> int | None:
    """The object that has a relation to the landmark, and plainly more so than its rivals."""
    sides, mark = boxes[:, 2:] - boxes[:, :2], landmark[2:] - landmark[:2]
    offsets = (boxes[:, :2] + boxes[:, 2:] - landmark[:2] - landmark[2:]) / 2
    gaps = np.abs(offsets) - (sides + mark) / 2
    distance = np.linalg.norm(gaps.clip(min=0), axis=1) + 0.5 * np.linalg.norm(offsets, axis=1)
    shared = np.minimum(-gaps, np.minimum(sides, mark)).clip(min=0).prod(1)
    inside, away = shared / sides.prod(1), offsets / (sides + mark) * 2
    lower = boxes[:, 3] - landmark[3]
    if relation == "far":
        return _best(distance, 0.1) if len(boxes) > 1 else None
    fits = {
        "nearest": distance < 2,
        "near": np.linalg.norm(gaps.clip(min=0), axis=1) < 0.12,
        "left": (away[:, 0] < -0.5) & (gaps[:, 1] < 0.1),
        "right": (away[:, 0] > 0.5) & (gaps[:, 1] < 0.1),
        "above": (away[:, 1] < -0.5) & (gaps[:, 0] < 0),
        "below": (away[:, 1] > 0.5) & (gaps[:, 0] < 0),
        "behind": (lower < -0.05) & (gaps[:, 0] < 0.02) & (gaps[:, 1] < 0.03) & (inside < 0.9),
        "before": (lower > 0.05) & (gaps[:, 0] < 0.02) & (gaps[:, 1] < 0.03) & (shared < 0.9 * mark.prod()),
        "on": (inside > 0.3) & (lower < 0.02) & (mark.prod() > 0.5 * sides.prod(1)),
    }[relation]
    best = _best(np.where(fits, -distance, -9), 0.06)
    return best if best is not None and fits[best] else None
