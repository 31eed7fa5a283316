"""The one place where the configs that earlier releases stored, in runs and model folders, become today's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def upgrade_config(cfg: Any) -> None:
    """Bring a `Config`, or a dict of its settings, up to date in place. One that is up to date stays as it is."""
    for step in _STEPS:
        step(cfg)


def _parts(value: Any, *kinds: str) -> Iterator[Any]:
    """The configs of the parts of these types, at any depth."""
    if isinstance(value, Mapping):
        if str(value.get("type")).removeprefix("mmdet.") in kinds:
            yield value
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _parts(item, *kinds)


def _name_the_heads_parts(cfg: Any) -> None:
    """Three switches chose between the paper's part and an extension, and overruled a part that was named."""
    switches = {
        "text_queries": ("start", "LearnedQueries", "TextQueries"),
        "gaussian_attention": ("attention", "AnchorAttention", "GaussianAttention"),
        "box_sampling": ("refine", "LogitRefinement", "BoxSampler"),
    }
    for head in _parts(cfg.get("model"), "DualQueryHead", "ProposalHead"):
        for switch, (part, papers, extension) in switches.items():
            if (is_on := head.pop(switch, None)) is not None:
                head[part] = {"type": extension if is_on else papers}


_STEPS: tuple[Callable[[Any], None], ...] = (_name_the_heads_parts,)  # the oldest first
