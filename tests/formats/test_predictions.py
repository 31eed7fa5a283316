"""The one result type, against plain lists."""

import numpy as np
import pytest

from mmground.formats.limits import MAX_PREDICTIONS
from mmground.formats.predictions import Predictions


def made_up(scores):
    """Every field of a box holds its score, so a field that is left behind shows."""
    column = scores[:, None]
    spans = [[(0, score)] for score in scores]
    return Predictions(0, column.repeat(4, 1), scores, spans, column, scores, extras={"heat": column})


@pytest.mark.parametrize("seed", range(10))
def test_all_fields_stay_together(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.integers(0, 9, rng.integers(0, 7)) for _ in range(2))
    found = made_up(first).joined(made_up(second), best_first=True).reaching(4)
    expected = sorted((score for score in [*first, *second] if score >= 4), reverse=True)
    columns = found.boxes[:, 3], found.scores, found.phrase_scores[:, 0], found.labels, found.extras["heat"][:, 0]
    assert all(column.tolist() == expected for column in columns)
    assert [spans[0][1] for spans in found.spans] == expected


def test_a_join_past_the_limit_keeps_the_best():
    scores = np.arange(MAX_PREDICTIONS)
    assert made_up(scores).joined(made_up(scores + 0.5), best_first=True).scores[-1] == MAX_PREDICTIONS / 2


def test_a_threshold_is_not_rounded_to_the_scores_precision():
    found = made_up(np.array([0.7], np.float32))  # 0.699999988
    assert not len(found.reaching(0.7).scores) and len(found.reaching(np.array([0.69])).scores) == 1
