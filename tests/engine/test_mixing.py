"""Data sets in a ratio, and samplers that never end."""

import itertools

import pytest
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook
from torch.utils.data import ConcatDataset, Dataset

from mmground.datasets import EpochSampler
from mmground.errors import GroundingError

MIXED = dict(type="MultiSourceSampler", batch_size=4, source_ratio=[1, 1])
SHORT = {"train_cfg.max_epochs": 2, "param_scheduler": None}


class Photos(Dataset):
    def __init__(self, size, width=2):
        self.size, self.width = size, width

    def __len__(self):
        return self.size

    def get_data_info(self, index):
        return {"width": self.width, "height": 2}


@DATA_SAMPLERS.register_module()
class ToyEndless(DefaultSampler):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


def test_an_epoch_based_run_mixes_two_sets_in_every_batch(toy_runner):
    class Seen(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            batches.append([point.tolist() for point in data_batch["inputs"]])

    runner, batches = toy_runner({**SHORT, "train_dataloader.sampler": MIXED}, batch=4), []
    parts = [type(runner.val_dataloader.dataset)(size) for size in (16, 2)]
    parts[1].points.fill_(9)
    runner._train_dataloader["dataset"] = ConcatDataset(parts)
    runner.register_hook(Seen())
    runner.train()
    assert [batch.count([9, 9]) for batch in batches] == [2] * 10  # 18 samples make five batches
    assert batches[:5] != batches[5:]


def test_ranks_share_an_epoch_of_an_endless_sampler(monkeypatch):
    shares = []
    for rank in range(3):
        for module in ("mmground.datasets.sampler", "mmengine.dataset.sampler"):
            monkeypatch.setattr(f"{module}.get_dist_info", lambda rank=rank: (rank, 3))
        shares += EpochSampler(Photos(12), dict(type="InfiniteSampler"), seed=0)
    assert sorted(shares) == list(range(12))


@pytest.mark.parametrize(
    ("parts", "changes", "cause"),
    [
        ([Photos(8), Photos(2)], {"source_ratio": [10, 1]}, r"takes \[4, 0\]"),
        ([Photos(8), Photos(0)], {}, r"sets of \[8, 0\]"),
        ([Photos(8), Photos(2, width=1)], {"type": "GroupMultiSourceSampler"}, "only some data sets have tall"),
    ],
)
def test_a_mix_that_could_not_fill_a_batch_is_refused(parts, changes, cause):
    with pytest.raises(GroundingError, match=cause):
        EpochSampler(ConcatDataset(parts), MIXED | changes, seed=0)


@pytest.mark.parametrize(
    ("split", "kind"), [("train", "ToyEndless"), ("val", "InfiniteSampler"), ("test", "InfiniteSampler")]
)
def test_another_endless_sampler_is_refused(toy_runner, split, kind):
    runner = toy_runner({**SHORT, f"{split}_dataloader.sampler.type": kind})
    with pytest.raises(GroundingError, match=f"{split}_dataloader: its sampler never ends"):
        runner.test() if split == "test" else runner.train()


def test_a_loop_of_iterations_without_a_batch_is_refused(toy_runner):
    loop = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=3)
    runner = toy_runner({"train_cfg": loop, "param_scheduler": None, "train_dataloader.drop_last": True}, batch=9)
    with pytest.raises(GroundingError, match="gives no batch"):
        runner.train()
