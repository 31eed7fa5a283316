import itertools

import numpy as np
import pytest
import torch

from open_vocab.queries import relations
from open_vocab.referring import layout


@pytest.mark.parametrize("seed", range(5))
def test_the_rival_counts_are_those_of_going_through_every_case(seed):
    rng = np.random.default_rng(seed)
    lefts, chances = rng.permutation(6) / 6, rng.random(6)
    boxes = torch.tensor([[[left, 0.2, left + 0.1, 0.6] for left in lefts]], dtype=torch.float32)
    ways = layout.beyond(boxes, relations(boxes, boxes))
    clues = layout.rival_clues(torch.tensor(chances[None], dtype=torch.float32), ways, layout.measures(boxes))
    assert clues.shape == (1, 6, layout.RIVAL_CLUES)
    expected = np.zeros((6, 7))
    for case in map(np.array, itertools.product([0, 1], repeat=6)):
        probability = np.where(case, 0.95 * chances, 1 - 0.95 * chances).prod()
        expected[np.arange(6), (lefts > lefts[:, None]) @ case] += probability
    np.testing.assert_allclose(clues[0, :, 0:50:10] / 2, expected[:, :5], atol=2e-3)  # the rivals to the right
