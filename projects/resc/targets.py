"""Which prompts of a batch are trained, and on which box."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models.samples import phrase_labels, sample_name


@dataclass
class PromptTargets:
    """The R distinct prompts of a batch that have a box, on the host."""

    rows: Tensor  # (R,) their rows among all prompts
    boxes: Tensor  # (R, 4) xyxy in input pixels
    weights: Tensor  # (R,) each one's share of the prompts with a box; 0 when there is none


def prompt_targets(
    samples: Sequence[DetDataSample], prompts: Sequence[Sequence[str]], image_of: Sequence[int]
) -> PromptTargets:
    """Give each prompt the hull of its boxes, because ReSC predicts one box.

    Captions of one image often repeat a phrase; such a prompt runs once and counts as often as it occurs. A batch
    without a box keeps its first prompt at weight 0, so that every parameter still gets a gradient.
    """
    texts = [text for group in prompts for text in group]
    counts = [len(group) for group in prompts]
    hulls = _hulls(samples, counts)
    images = np.repeat(image_of, counts).tolist()
    first_row: dict[tuple[object, ...], int] = {}
    repeats: Counter[int] = Counter()
    for row in np.flatnonzero((hulls[:, 2:] > hulls[:, :2]).all(1)).tolist():
        repeats[first_row.setdefault((images[row], texts[row], hulls[row].tobytes()), row)] += 1
    if not repeats:
        return PromptTargets(torch.tensor([0]), torch.tensor([[0.0, 0.0, 1.0, 1.0]]), torch.zeros(1))
    rows, weights = torch.tensor(list(repeats)), torch.tensor(list(repeats.values()))
    return PromptTargets(rows, torch.from_numpy(hulls)[rows], weights / weights.sum())


def _hulls(samples: Sequence[DetDataSample], counts: Sequence[int]) -> np.ndarray:
    """(prompts, 4); a prompt without a box gets an empty one."""
    instances = [sample.gt_instances for sample in samples]
    boxes = torch.cat([get_box_tensor(each.bboxes) for each in instances]).float().cpu().numpy()
    labels = np.concatenate(phrase_labels(samples))
    owners = np.repeat(np.arange(len(samples)), [len(each) for each in instances])
    for is_bad, cause in (
        (~np.isfinite(boxes).all(1), "a box is not finite"),
        (labels >= np.asarray(counts)[owners], "a box's phrase has no prompt"),
    ):
        if is_bad.any():
            raise GroundingError(f"{sample_name(samples[owners[is_bad][0]])}: {cause}")
    rows = np.cumsum([0, *counts])[owners] + labels
    hulls = np.tile(np.array([np.inf, np.inf, -np.inf, -np.inf], dtype=np.float32), (sum(counts), 1))
    np.minimum.at(hulls[:, :2], rows, boxes[:, :2])
    np.maximum.at(hulls[:, 2:], rows, boxes[:, 2:])
    return hulls
