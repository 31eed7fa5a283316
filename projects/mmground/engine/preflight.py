"""What a run should be told before its first step."""

from collections.abc import Iterator
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.logging import MMLogger
from torch import nn

from mmground.errors import GroundingError


def dataset_parts(dataset: Any) -> Iterator[Any]:
    """The data sets inside any wrappers."""
    inner = getattr(dataset, "datasets", None) or [*filter(None, [getattr(dataset, "dataset", None)])]
    yield from (part for each in inner for part in dataset_parts(each)) if inner else [dataset]


def describe_parts(model: nn.Module) -> str:
    """Which of a model's parts train and which are frozen, with their millions of weights."""
    counts: dict[bool, dict[str, int]] = {True: {}, False: {}}
    for name, parameter in model.named_parameters():
        own, part = counts[parameter.requires_grad], name.partition(".")[0]
        own[part] = own.get(part, 0) + parameter.numel()
    trained, frozen = (
        ", ".join(f"{part} {count / 1e6:.3g}M" for part, count in own.items()) or "nothing" for own in counts.values()
    )
    return f"Trained: {trained}. Frozen: {frozen}."


def _box_counts(dataset: Any) -> Iterator[int]:
    """For each sample of ours, the boxes that one text must find. Other data sets are not looked at."""
    for part in dataset_parts(dataset):
        if not hasattr(part, "read_options"):
            yield 1
            continue
        for index in range(len(part)):
            labels = [
                item["bbox_label"]
                for item in BaseDataset.get_data_info(part, index)["instances"]
                if not item["ignore_flag"]
            ]
            yield max(map(labels.count, set(labels)), default=0) if part.class_prompts else len(labels)


def check_run(model: Any, train: Any, val: Any, rates: Any, logger: MMLogger) -> None:
    """Warn of what would pass in silence, and refuse what would fail later."""
    logger.info(describe_parts(model))
    for name in rates:
        if not any(parameter.requires_grad for parameter in model.get_submodule(name).parameters()):
            logger.warning(f"optim_wrapper gives `{name}` a learning rate, but that part is frozen and will not change")
    if val is not None and not any(_box_counts(val)):
        raise GroundingError(
            "the validation data has no box, so no score would be defined; give it some, or turn it off"
        )
    if not any(_box_counts(train)):
        if not getattr(model, "learns_absence", True):
            raise GroundingError(f"the training data has no box, and {type(model).__name__} learns only from boxes")
        logger.warning("The training data has no box, so the model will learn that nothing is ever there")
    if limit := getattr(getattr(model, "bbox_head", None), "max_boxes", None):
        crowded = [count for count in _box_counts(train) if count > limit]
        if crowded:
            logger.warning(
                f"{len(crowded):,} samples have more boxes than the {limit} queries, up to {max(crowded)}; the rest of "
                "their boxes are not trained on. Raise model.bbox_head.num_queries"
            )
