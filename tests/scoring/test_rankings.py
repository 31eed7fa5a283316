"""Resampled APs equal those of a data set in which each sample stands as often as it was drawn."""

import numpy as np
import pytest

from mmground.scoring.box_ap import BoxAPTable
from mmground.scoring.rankings import Outcomes


@pytest.mark.parametrize("seed", range(20))
def test_weights_are_repeats(seed):
    rng, results = np.random.default_rng(seed), []
    for _ in range(12):
        results.append({})
        for name in rng.choice(list("abcde"), rng.integers(4), replace=False):
            count = rng.integers(6)
            states = rng.choice(np.array([-1, 0, name != "e"], np.int8), (10, count))
            instances = (states == 1).sum(1).max() + rng.integers(2)
            results[-1][str(name)] = Outcomes(np.sort(rng.random(count))[::-1], states, instances)
    table, weights = BoxAPTable(results), rng.integers(3, size=12)
    repeated = BoxAPTable([result for result, times in zip(results, weights, strict=True) for _ in range(times)])
    assert table.scores(weights) == pytest.approx(repeated.scores(), abs=1e-10)
    assert table.scores_at_half(weights) == pytest.approx(repeated.scores_at_half(), abs=1e-10)
    assert table.scores(0 * weights) == {}
