"""Which steps a caller wants. Bad values and missing extras show here, before a model is loaded."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from mmground.errors import GroundingError, require_extra
from mmground.toolkit.inference.postprocessing.tile_merger import Tile, check_tile

FRAME_RATE = 25.0  # of images that are taken as frames
GOES_ON = 0.5  # of the threshold: a box that scores so much keeps a track alive, though it is not shown
_MOST_EVERY = 1_000_000


@dataclass(frozen=True)
class PostProcessing:
    """`GroundingInferencer.__call__` describes the fields."""

    tile: Tile = None
    masks: bool = False
    track: bool = False
    every: int = 1
    frame_rate: float = FRAME_RATE

    def __post_init__(self) -> None:
        check_tile(self.tile)
        if not (isinstance(self.every, Integral) and 1 <= self.every <= _MOST_EVERY):
            raise GroundingError(f"`every` is a whole number from 1 to {_MOST_EVERY:,}, not {self.every!r}")
        if not (isinstance(self.frame_rate, Real) and math.isfinite(self.frame_rate) and 0 < self.frame_rate <= 1000):
            raise GroundingError(f"the frame rate is above 0 and at most 1,000 a second, not {self.frame_rate!r}")
        if self.masks:
            require_extra("a mask", "masks", "torch", "transformers")
        if self.track:
            require_extra("a track", "track", "trackers", "supervision")
