"""Hooks for the validations of a training run: the same model on every rank, and a loss."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import PolygonMasks
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmground.engine.train_loop import seed_generators
from mmground.errors import GroundingError
from mmground.models import GroundingDetector
from mmground.models.samples import input_boxes
from mmground.models.weights import unwrapped

_MOST_CLASSES = 100  # a loss runs all of a sample's classes at once, where a prediction runs a part at a time


class BroadcastBuffersHook(Hook):
    """Validate on every rank with the buffers that a checkpoint holds, such as batch norm's: those of rank 0."""

    priority = "LOWEST"  # after a moving average has put its statistics in

    def before_val_epoch(self, runner: Runner) -> None:
        saved = runner.model.state_dict()
        for name, buffer in runner.model.named_buffers():
            if name in saved:
                broadcast(buffer)


@HOOKS.register_module()
class ValLossHook(Hook):
    """Add `val_loss` to the scores of each validation in a training run: the model's loss in evaluation mode.

    Every rank takes the same samples. So the ranks stay in step where a loss communicates, and their number does not
    change the result. A batch that the loss cannot take is left out, with a warning.

    Args:
        num_samples: The most samples to use, spread evenly over the data and the same each time. 0 turns it off.
    """

    priority = "HIGHEST"  # before the scores are logged, and before a moving average leaves the model

    def __init__(self, num_samples: int = 64) -> None:
        self.num_samples = num_samples

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if metrics is None or runner.message_hub.get_info("max_iters") is None:  # the run does not train
            return
        runner.message_hub.log_scalars.pop("val/val_loss", None)  # the log would show the mean of all validations
        loader, losses, failures = runner.val_dataloader, [], []
        count, size = min(self.num_samples, len(loader.dataset)), loader.batch_size or 1
        indices = [number * len(loader.dataset) // count for number in range(count)]
        with _fixed_random_numbers():
            for batch in (indices[start : start + size] for start in range(0, count, size)):
                try:
                    data = loader.collate_fn([loader.dataset[index] for index in batch])
                    losses += [_loss(unwrapped(runner.model), data)] * len(batch)
                except Exception as error:  # a loss may need what only training data has, and that must not end a run
                    failures.append(f"{type(error).__name__}: {error}")
        if failures:
            runner.logger.warning(f"val_loss leaves out {count - len(losses)} of its {count} samples. {failures[0]}")
        if losses:
            metrics["val_loss"] = float(np.mean(losses))


@contextmanager
def _fixed_random_numbers() -> Iterator[None]:
    """Draw the same noise each time, as for denoising queries, and leave the generators as they were."""
    python_state, numpy_state, on_gpu = random.getstate(), np.random.get_state(), get_device() == "cuda"
    with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else []):
        seed_generators(0, on_gpu)
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@torch.no_grad()
def _loss(model: Any, data: dict[str, Any]) -> float:
    batch = model.data_preprocessor(data, False)
    for sample in batch.get("data_samples", ()):
        if len(sample.get("class_prompts") or ()) > _MOST_CLASSES:
            raise GroundingError(f"a sample has more than {_MOST_CLASSES} classes")
        _move_truth_to_input(sample)
    model.training = not isinstance(model, GroundingDetector)  # mmdet's DINO builds what its loss needs only then
    try:
        return float(model.parse_losses(model(**batch, mode="loss"))[0])
    finally:
        model.eval()


def _move_truth_to_input(sample: DetDataSample) -> None:
    """From the original image's pixels, where a test pipeline leaves it."""
    truth, scale = sample.gt_instances, tuple(sample.get("scale_factor", (1, 1)))
    left, top = sample.get("pad_offset", (0, 0))
    truth.bboxes = input_boxes(get_box_tensor(truth.bboxes), sample)
    if "masks" in truth:
        masks = truth.masks.to_bitmap() if isinstance(truth.masks, PolygonMasks) else truth.masks
        masks = masks.resize((round(masks.height * scale[1]), round(masks.width * scale[0])))
        truth.masks = masks.expand(*sample.img_shape[:2], top, left)
