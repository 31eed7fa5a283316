import itertools
import random

import pytest
from torch.utils.data import ConcatDataset, Dataset

from mmground.datasets import sampler as module
from mmground.errors import GroundingError


class Captions(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def image_groups(self):
        return [[i for i, other in enumerate(self.images) if other == image] for image in sorted(set(self.images))]


def on_ranks(monkeypatch, dataset, world_size, **options):
    samplers = []
    for rank in range(world_size):
        monkeypatch.setattr(module, "get_dist_info", lambda rank=rank: (rank, world_size))
        samplers.append(module.ImageGroupSampler(dataset, seed=3, **options))
    return samplers


@pytest.mark.parametrize("seed", range(20))
def test_images_stay_whole_and_only_training_repeats(monkeypatch, seed):
    rng = random.Random(seed)
    images = [image for image in range(rng.randint(5, 30)) for _ in range(rng.randint(1, 6))]
    rng.shuffle(images)
    world_size = rng.randint(1, 5)
    for shuffle, epoch in itertools.product((False, True), range(3)):
        samplers = on_ranks(monkeypatch, Captions(images), world_size, shuffle=shuffle)
        for sampler in samplers:
            sampler.set_epoch(epoch)
        drawn = [list(sampler) for sampler in samplers]
        lengths = [len(rows) for rows in drawn]
        assert lengths == [len(sampler) for sampler in samplers]
        assert max(lengths) - min(lengths) <= (0 if shuffle else 6)
        firsts = [index for rows in drawn for index in (dict.fromkeys(rows) if shuffle else rows)]
        assert sorted(firsts) == list(range(len(images)))
        assert len(list(itertools.groupby(images[index] for index in firsts))) == len(set(images))


def test_each_epoch_has_its_own_repeatable_order():
    sampler = module.ImageGroupSampler(Captions(list(range(20))), seed=0)
    first, again = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first == again != list(sampler)


def test_groups_reach_through_a_concatenation():
    dataset = ConcatDataset([Captions([0, 1, 0]), ["plain", "list"], Captions([5, 5])])
    assert module.image_groups(dataset) == [[0, 2], [1], [3], [4], [5, 6]]


def test_more_ranks_than_images_can_test_but_not_train(monkeypatch):
    assert [list(s) for s in on_ranks(monkeypatch, Captions([0, 0]), 2, shuffle=False)] == [[0, 1], []]
    with pytest.raises(GroundingError, match="too few to train 2 ranks"):
        on_ranks(monkeypatch, Captions([0, 0]), 2, shuffle=True)
