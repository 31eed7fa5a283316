"""What a model offers that can be taught classes in seconds, over the stored maps of a frozen encoder."""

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
    crowds: Tensor  # (C, 4) regions that say nothing about their class
    crowd_labels: Tensor  # (C,)
    is_labelled: Tensor  # (K,) False for a class that nobody looked for in this image


class ClassLearner(Protocol):
    """Fits lessons for K classes. What a lesson says of one class does not touch any other class or word."""

    encoder: nn.Module  # from a normalised image to its maps

    def fit(
        self, examples: Sequence[Example], subsets: Tensor, wanted: Tensor, afresh: Tensor, is_complete: bool
    ) -> list[Any]:
        """A lesson from each of the (F, examples) `subsets`, for the classes that the (F, K) `wanted` marks.

        Args:
            afresh: (K,) the classes whose earlier lessons are set aside, since the examples hold all that made them.
            is_complete: Every thing of a class is marked. Otherwise what looks like a marked one may be one.
        """

    def detect(self, maps: Sequence[Tensor], lesson: Any = None) -> tuple[Tensor, Tensor]:
        """One image's (K, Q, 4) boxes and (K, Q) scores, as the model would answer with the lesson or does without."""

    def adopt(self, lesson: Any, labels: Collection[int], config: Mapping[str, Any]) -> dict[str, Any]:
        """Give the model these classes of a lesson, changing none of its tensors. Returns its new `config`."""
