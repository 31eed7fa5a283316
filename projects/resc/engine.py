"""What the paper's recipe needs from a run: a fixed total batch, and a count of the texts that were cut."""

from typing import Any

from mmdet.registry import DATA_SAMPLERS, HOOKS
from mmengine.dist import all_gather_object, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import BatchSampler, Sampler

from mmground.errors import GroundingError
from mmground.models.weights import unwrapped


@DATA_SAMPLERS.register_module()
class TotalBatchSampler(BatchSampler):
    """Takes the loader's `batch_size` as the total over all ranks, so that the recipe holds on 1, 2, 4 or 8 GPUs."""

    def __init__(self, sampler: Sampler[int], batch_size: int, drop_last: bool = False) -> None:
        ranks = get_world_size()
        if batch_size % ranks:
            raise GroundingError(
                f"{ranks} ranks cannot share a total batch of {batch_size} evenly; set train_dataloader.batch_size "
                "to a multiple of the ranks"
            )
        super().__init__(sampler, batch_size // ranks, drop_last)


@HOOKS.register_module()
class CutQueriesHook(Hook):
    """After each pass over a data set, log how many texts were cut to the text encoder's `max_tokens`."""

    def __init__(self) -> None:
        self.counts = {mode: [0, 0] for mode in ("train", "val", "test")}  # cut, all

    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None, mode: str = "train"
    ) -> None:
        model = unwrapped(runner.model)
        texts = [text for sample in data_batch["data_samples"] for text in model.queries(sample)]
        backend = model.tokenizer.backend
        self.counts[mode][0] += sum(bool(backend.encode(text).overflowing) for text in texts)
        self.counts[mode][1] += len(texts)

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        cut, total = map(sum, zip(*all_gather_object(self.counts[mode]), strict=True))
        self.counts[mode] = [0, 0]
        limit = unwrapped(runner.model).tokenizer.max_tokens
        runner.logger.info(f"{cut} of {total} {mode} queries were cut to {limit} tokens, special tokens included")
