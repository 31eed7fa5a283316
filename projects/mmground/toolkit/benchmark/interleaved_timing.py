"""Timing several things in turns, so that a noisy machine slows them alike."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

Times = dict[str, list[float]]


def take_turns(subjects: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int) -> dict[str, Times]:
    """Each subject's times in each round. A round before those warms up, and is left out."""
    times: dict[str, Times] = {name: defaultdict(list) for name in subjects}
    for number in tqdm(range(rounds + 1), ", ".join(subjects), unit=" rounds", disable=None, leave=False):
        for name, subject in subjects.items():
            for key, seconds in subject().items():
                if number:
                    times[name][key].append(seconds)
    return times


def spread(values: Sequence[float], factor: float = 1) -> dict[str, float]:
    return {"median": factor * statistics.median(values), "min": factor * min(values), "max": factor * max(values)}


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """The spread of the ratio within each round."""
    return spread([above / below for above, below in zip(numerators, denominators, strict=True)])
