"""A training loop whose resumed runs equal uninterrupted ones."""

import random
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmengine.device import get_device
from mmengine.runner import EpochBasedTrainLoop
from torch.utils.data import DataLoader, Dataset, IterableDataset

_ORDER, _BATCH, _STEP = range(3)  # what a seed is drawn for


def _seed_generators(seed: int, on_device: bool = False) -> None:
    random.seed(seed)
    np.random.seed(seed)
    (torch if on_device else torch.default_generator).manual_seed(seed)  # the first takes milliseconds


class _SeededBatches(Dataset[list[Any]]):
    """Loads a batch from its seed and its indices, so that it is the same in any worker and after any other batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: tuple[int, Sequence[int]]) -> list[Any]:
        seed, indices = batch
        _seed_generators(seed)
        return [self.dataset[index] for index in indices]


@LOOPS.register_module()
class ResumableTrainLoop(EpochBasedTrainLoop):
    """An `EpochBasedTrainLoop` that resumes from any step. `GroundingRunner` uses it in place of mmengine's.

    The order of an epoch, each batch's augmentation and each step's dropout follow from the run's seed, the rank and
    the place in the run. A resumed run therefore needs no generator's state, and loads no batch that it skips.
    """

    _epoch: int
    _iter: int

    def run_epoch(self) -> None:
        done = self._iter - self._epoch * len(self.dataloader)
        _seed_generators(self._seed(_ORDER, 0))
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        for number, batch in enumerate(self._batches_from(done), done):
            _seed_generators(self._seed(_STEP, number), on_device=get_device() != "cpu")
            self.run_iter(number, batch)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1
        self._iter = self._epoch * len(self.dataloader)  # a batch sampler's length may be an estimate

    def data_order(self) -> dict[str, int | None]:
        """What a checkpoint needs, beside the run's seed, to tell which samples its epoch has left."""
        seed = getattr(self._sampler(), "seed", None)
        sampler_seed = None if seed is None else int(seed)
        return {"sampler_seed": sampler_seed, "ranks": self.runner.world_size, "steps": len(self.dataloader)}

    def restore(self, order: dict[str, int | None]) -> bool:
        """Take up a checkpoint's `data_order`. Return False where it cannot be, and the epoch then starts anew."""
        if order.get("sampler_seed") is not None and hasattr(self._sampler(), "seed"):
            self._sampler().seed = order["sampler_seed"]  # it was drawn before the checkpoint's seed was known
        done = self._iter - self._epoch * len(self.dataloader)
        if done == 0 or (order == self.data_order() and 0 < done <= len(self.dataloader)):
            return True
        self._iter -= done
        return False

    def _sampler(self) -> Any:
        return getattr(self.dataloader.batch_sampler, "sampler", self.dataloader.sampler)

    def _seed(self, purpose: int, number: int) -> int:
        key = [self.runner.seed, self.runner.rank, self._epoch, number, purpose]
        return int(np.random.SeedSequence(key).generate_state(1)[0])

    def _batches_from(self, start: int) -> Iterable[Any]:
        loader = self.dataloader
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return islice(loader, start, None)
        plan = [(self._seed(_BATCH, number), list(indices)) for number, indices in enumerate(loader.batch_sampler)]
        kept = ("collate_fn", "num_workers", "worker_init_fn", "pin_memory", "prefetch_factor", "timeout")
        options = {name: getattr(loader, name) for name in (*kept, "multiprocessing_context")}
        return DataLoader(_SeededBatches(loader.dataset), batch_size=None, sampler=plan[start:], **options)
