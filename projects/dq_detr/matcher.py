"""Which query pair learns which (phrase, box) pair."""

import torch
from mmdet.registry import TASK_UTILS

from mmground.models.matching import Matches, PhraseBoxMatcher
from mmground.models.targets import Targets


@TASK_UTILS.register_module("DualQueryMatcher")
class Matcher(PhraseBoxMatcher):
    """Hungarian matching of query pairs with (phrase, box) pairs. `PhraseBoxMatcher` has the arguments."""


def denoising_matches(targets: Targets, num_groups: int, num_layers: int) -> Matches:
    """Match each noised box with the target that it came from."""
    first = targets.boxes.shape[1] * torch.arange(num_groups, device=targets.slots.device)
    query, target = (first[:, None] + targets.slots).flatten(), targets.slots.repeat(num_groups)
    return Matches(targets.rows.repeat(num_groups), query.expand(num_layers, -1), target.expand(num_layers, -1))
