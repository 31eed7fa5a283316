"""The interface for few-shot learning: fitting class heads on the cached maps of a frozen encoder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn


@dataclass(eq=False)
class Example:
    """A labelled image, for a learner's K classes. Boxes are xyxy fractions of the image."""

    maps: Callable[[], tuple[Tensor, ...]]  # reads the encoder's (1, C, H, W) maps
    boxes: Tensor  # (T, 4)
    labels: Tensor  # (T,)
    crowds: Tensor  # (C, 4) regions that are ignored for their class
    crowd_labels: Tensor  # (C,)
    is_labelled: Tensor  # (K,) False for a class that nobody looked for in this image


class ClassLearner(Protocol):
    """Fits a head for each of K classes. A class's head changes no other class or word."""

    encoder: nn.Module  # from a normalised image to its maps

    def fit(
        self, examples: Sequence[Example], subsets: Tensor, wanted: Tensor, afresh: Tensor, is_complete: bool
    ) -> list[Any]:
        """Fit the heads F times, each time on a subset of the examples.

        Args:
            subsets: (F, examples) True for the examples of each fit.
            wanted: (F, K) True for the classes of each fit.
            afresh: (K,) True where a class's earlier head is discarded, since its images are all among the examples.
            is_complete: Every object of a class has a box. Otherwise a look-alike without one is no counter-example.

        Returns:
            The heads of each fit, in any form that `detect` and `adopt` take.
        """

    def detect(self, maps: Sequence[Tensor], heads: Any = None) -> tuple[Tensor, Tensor]:
        """One image's (K, Q, 4) boxes and (K, Q) scores, with these heads or else with the model's own."""

    def adopt(self, heads: Any, labels: Collection[int], config: Mapping[str, Any]) -> dict[str, Any]:
        """Give the model the heads of these classes, without writing to its tensors. Returns its new `config`."""
