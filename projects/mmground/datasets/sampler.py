"""A sampler that keeps the captions of an image together, so that the image is encoded once."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import RepeatDataset
from mmengine.dist import get_dist_info, sync_random_seed
from torch.utils.data import ConcatDataset, Sampler

from mmground.errors import GroundingError, counted


def image_groups(dataset: Any) -> list[list[int]]:
    """The sample indices of each image. A data set that cannot tell has one group for each sample."""
    if isinstance(dataset, ConcatDataset | RepeatDataset):
        parts: list[Any] = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset] * dataset.times
        starts = itertools.accumulate(map(len, parts), initial=0)
        return [
            [start + index for index in group]
            for start, part in zip(starts, parts, strict=False)
            for group in image_groups(part)
        ]
    size = len(dataset)
    if not hasattr(dataset, "image_groups"):
        return [[index] for index in range(size)]
    groups = ([index for index in group if index < size] for group in dataset.image_groups())  # `num_batch_per_epoch`
    return [group for group in groups if group]


def deal(sizes: list[int], world_size: int) -> list[int]:
    """The rank of each group: the largest first, each to the rank with the fewest samples.

    The ranks' totals depend on the sizes and not on their order, so every epoch has the same length.
    """
    loads = [(0, rank) for rank in range(world_size)]
    ranks = [0] * len(sizes)
    for group in sorted(range(len(sizes)), key=lambda group: -sizes[group]):
        load, ranks[group] = loads[0]
        heapq.heapreplace(loads, (load + sizes[group], ranks[group]))
    return ranks


@DATA_SAMPLERS.register_module()
class ImageGroupSampler(Sampler[int]):
    """The samples of an image are adjacent and go to one rank.

    Args:
        shuffle: Draw a new order of the images, and of each image's samples, for every epoch.
        round_up: Repeat samples until all ranks have as many, which training needs. The default is `shuffle`, so
            a test sees each sample once.
    """

    def __init__(
        self, dataset: Any, shuffle: bool = True, seed: int | None = None, round_up: bool | None = None
    ) -> None:
        self.rank, self.world_size = get_dist_info()
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = sync_random_seed() if seed is None else seed
        self.epoch = 0
        self.groups = image_groups(dataset)
        sizes = [len(group) for group in self.groups]
        loads = np.bincount(np.array(deal(sizes, self.world_size), dtype=int), sizes, self.world_size)
        round_up = shuffle if round_up is None else round_up
        if round_up and not loads.min():
            images = counted(len(sizes), "image")
            raise GroundingError(f"the data set has {images}, too few to train {self.world_size} ranks")
        self.num_samples = int(loads.max() if round_up else loads[self.rank])

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        groups = self.groups
        if self.shuffle:
            groups = [groups[index] for index in random.permutation(len(groups))]
        if self.world_size > 1:
            ranks = deal([len(group) for group in groups], self.world_size)
            groups = [group for group, rank in zip(groups, ranks, strict=True) if rank == self.rank]
        if self.shuffle:
            groups = [random.permutation(group).tolist() for group in groups]
        return itertools.islice(itertools.cycle(itertools.chain.from_iterable(groups)), self.num_samples)

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
