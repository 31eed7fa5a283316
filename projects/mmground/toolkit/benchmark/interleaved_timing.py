"""Interleaved timing, so that a noisy machine slows all cases alike."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

Times = dict[str, list[float]]


def interleave(cases: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int) -> dict[str, Times]:
    """Each case's times in each round. A round before those warms up, and is left out."""
    times: dict[str, Times] = {name: defaultdict(list) for name in cases}
    for number in tqdm(range(rounds + 1), ", ".join(cases), unit=" rounds", disable=None, leave=False):
        for name, case in cases.items():
            for key, seconds in case().items():
                if number:
                    times[name][key].append(seconds)
    return times


def spread(values: Sequence[float], factor: float = 1) -> dict[str, float]:
    return {"median": factor * statistics.median(values), "min": factor * min(values), "max": factor * max(values)}


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """The spread of the ratio within each round."""
    return spread([above / below for above, below in zip(numerators, denominators, strict=True)])
