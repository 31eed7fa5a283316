"""The average precisions of many classes at many thresholds, in a form that is quick to resample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmground.scoring.average_precision import RECALL_LEVELS, SampleMatches, interpolated_ap
from mmground.scoring.boxes import ratio

TRUE, FALSE, IGNORED = 1, 0, -1


@dataclass(frozen=True, eq=False, slots=True)
class Outcomes:
    """The predictions of one class in one sample, in descending score, and what each is at each of T thresholds."""

    scores: np.ndarray  # (N,)
    states: np.ndarray  # (T, N)
    num_instances: int

    def at(self, level: int) -> SampleMatches:
        is_kept = self.states[level] != IGNORED
        return SampleMatches(self.scores[is_kept], self.states[None, level, is_kept] == TRUE, self.num_instances)


class Rankings:
    """A ranking for each class and threshold. Equal scores keep the order of the samples.

    Args:
        classes: For each class, the numbers of some of `count` samples and their outcomes. It must have an instance.
        levels: Take only so many of the thresholds.
    """

    def __init__(self, classes: Mapping[Any, Sequence[tuple[int, Outcomes]]], count: int, levels: int = 10) -> None:
        self.keys, self.levels = list(classes), levels
        self.instances = np.zeros((len(classes), count))
        self.ranked = []  # each class's (N,) samples and (T, N) states
        for number, group in enumerate(classes.values()):
            rows, outcomes = zip(*group, strict=True)
            np.add.at(self.instances[number], list(rows), [item.num_instances for item in outcomes])
            order = np.argsort(-np.concatenate([item.scores for item in outcomes]), kind="stable")
            owners = np.repeat(np.array(rows, np.int32), [len(item.scores) for item in outcomes])
            states = np.concatenate([item.states[:levels] for item in outcomes], 1)
            self.ranked.append((owners[order], states[:, order]))

    def table(self, weights: np.ndarray | None = None) -> dict[Any, np.ndarray]:
        """The (T,) APs in percent of each class that has an instance, with each sample counted `weights` times."""
        if not self.keys:
            return {}
        totals = self.instances.sum(1) if weights is None else self.instances @ weights
        values = 100 * (self._plain(totals) if weights is None else self._weighted(weights, totals))
        return {key: levels for key, levels, total in zip(self.keys, values, totals.tolist(), strict=True) if total}

    def _plain(self, totals: np.ndarray) -> np.ndarray:
        def average_precision(states: np.ndarray, total: float) -> float:
            ranks = np.flatnonzero(states[states != IGNORED]) + 1
            return interpolated_ap(np.arange(1, len(ranks) + 1), ranks, total)

        pairs = zip(self.ranked, totals, strict=True)
        return np.array([[average_precision(level, total) for level in states] for (_, states), total in pairs])

    @cached_property
    def _steps(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """All rankings' true positives in a row: how many predictions each sample has had since the one before, as a
        sparse matrix; and each one's sample, its ranking, and where that ranking starts."""
        from scipy import sparse  # half a second, which only resampling needs

        blocks, samples = [], []
        for owners, levels in self.ranked:
            for states in levels:
                ranks = np.flatnonzero(states == TRUE)
                counted = np.flatnonzero(states[: ranks[-1] + 1 if len(ranks) else 0] != IGNORED)
                entries = np.ones(len(counted)), (np.searchsorted(ranks, counted), owners[counted])
                blocks.append(sparse.csr_matrix(entries, (len(ranks), self.instances.shape[1])))
                samples.append(owners[ranks])
        lengths = np.array(list(map(len, samples)))
        rankings = np.repeat(np.arange(len(lengths)), lengths)
        return sparse.vstack(blocks, "csr"), np.concatenate(samples), rankings, (lengths.cumsum() - lengths)[rankings]

    def _weighted(self, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """`interpolated_ap` of all rankings at once."""
        steps, samples, rankings, starts = self._steps
        running = (np.append(0, each.cumsum()) for each in (weights[samples], steps @ weights.astype(float)))
        true, kept = (each[1:] - each[starts] for each in running)
        # Complex numbers compare by their real part first, so that a maximum does not run on into another ranking.
        best = np.maximum.accumulate((1j * ratio(true, kept) - rankings)[::-1])[::-1].imag
        reached = np.searchsorted(RECALL_LEVELS, ratio(true, totals[rankings // self.levels]), "right")
        gained = reached - np.where(starts == np.arange(len(starts)), 0, np.roll(reached, 1))
        sums = np.bincount(rankings, best * gained, len(self.keys) * self.levels)
        return sums.reshape(-1, self.levels) / len(RECALL_LEVELS)
