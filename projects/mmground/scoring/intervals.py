"""Confidence intervals by resampling images: the captions of one image rise and fall together."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

Scorer = Callable[[np.ndarray | None], dict[str, float]]  # from the weight of each sample, or None for all ones
Interval = tuple[float, float]
RESAMPLES = 1000
CONFIDENCE = 95


@dataclass(frozen=True)
class Difference:
    """`relative_gain` is 100 × difference / baseline, as in ReSC's Table 2; None for a baseline of 0."""

    score: float
    baseline: float
    difference: float
    interval: Interval | None
    relative_gain: float | None


def resampled_weights(image_numbers: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """How often each sample is drawn, when as many images as there are get drawn with replacement."""
    _, first, image_of = np.unique(image_numbers, return_index=True, return_inverse=True)
    image_of = first.argsort().argsort()[image_of]  # numbered by first sample, whatever the order of the file
    generator = np.random.default_rng(seed)
    for _ in range(resamples):
        yield np.bincount(generator.integers(len(first), size=len(first)), minlength=len(first))[image_of]


def remembering(scorer: Scorer) -> Scorer:
    """For a scorer that meets the same draws twice."""
    known: dict[bytes, dict[str, float]] = {}

    def scores(weights: np.ndarray | None) -> dict[str, float]:
        if (key := b"" if weights is None else hashlib.sha256(weights.tobytes()).digest()) not in known:
            known[key] = scorer(weights)
        return known[key]

    return scores


def confidence_intervals(
    scorer: Scorer, image_numbers: np.ndarray, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Interval]:
    """The percentile interval of each score. A draw in which a score is undefined is passed over for that score."""
    draws = defaultdict(list)
    for weights in resampled_weights(image_numbers, resamples, seed):
        for name, value in scorer(weights).items():
            draws[name].append(value)
    tail = (100 - CONFIDENCE) / 2
    return {name: (float(np.percentile(v, tail)), float(np.percentile(v, 100 - tail))) for name, v in draws.items()}


def paired_comparison(
    scorer: Scorer, baseline: Scorer, image_numbers: np.ndarray, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Difference]:
    """The difference in each score that both have, with both scored on the same draws."""

    def differences(weights: np.ndarray | None) -> dict[str, float]:
        theirs = baseline(weights)
        return {name: value - theirs[name] for name, value in scorer(weights).items() if name in theirs}

    intervals = confidence_intervals(differences, image_numbers, resamples, seed)
    ours, theirs = scorer(None), baseline(None)
    gaps = {name: value - theirs[name] for name, value in ours.items() if name in theirs}
    gains = {name: 100 * gap / theirs[name] for name, gap in gaps.items() if theirs[name]}
    return {key: Difference(ours[key], theirs[key], gaps[key], intervals.get(key), gains.get(key)) for key in gaps}
