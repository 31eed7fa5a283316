"""Example boxes that are marked on the page, by clicks on their opposite corners."""

from dataclasses import dataclass

import numpy as np
from PIL import ImageDraw

from mmground.errors import GroundingError
from mmground.formats.class_data import Examples
from mmground.formats.class_lists import class_caption
from mmground.formats.records import make_record
from mmground.images import image_size, read_rgb
from mmground.pictures.panels import PALETTE, scaled

NAME = "example"  # a word that finds nothing by itself
_LONGEST = 1024  # side of the picture that is clicked


@dataclass(frozen=True)
class Marks:
    """They stay when the photograph changes, so that things like them can be found in another."""

    path: str = ""
    corners: tuple[tuple[float, float], ...] = ()  # in the photograph's pixels

    def clicked(self, path: str, x: float, y: float) -> "Marks":
        """With one more corner, given in the pixels of `picture`. A click on another photograph starts anew."""
        scale = _scale(path)
        return Marks(path, (*(self.corners if path == self.path else ()), (x / scale, y / scale)))

    @property
    def boxes(self) -> list[list[float]]:
        pairs = zip(self.corners[::2], self.corners[1::2], strict=False)
        return [np.sort(pair, 0).ravel().tolist() for pair in pairs if np.ptp(pair, axis=0).all()]

    def examples(self) -> Examples:
        record = make_record(0, self.path, image_size(self.path), *class_caption([NAME]), [self.boxes])
        return Examples((NAME,), [{**record, "labelled": {NAME}}], [])

    def picture(self, path: str | None) -> np.ndarray | None:
        """A photograph with its marks; None where there is none that can be read."""
        try:
            image = scaled(read_rgb(path or ""), scale := _scale(path or ""))
        except GroundingError:
            return None
        draw = ImageDraw.Draw(image)
        for x, y in np.reshape(self.corners if path == self.path else (), (-1, 2)) * scale:
            draw.ellipse((x - 7, y - 7, x + 7, y + 7), PALETTE[0])
        for box in self.boxes if path == self.path else ():
            draw.rectangle([side * scale for side in box], outline=PALETTE[0], width=4)
        return np.array(image)


def _scale(path: str) -> float:
    return _LONGEST / max(image_size(path))
