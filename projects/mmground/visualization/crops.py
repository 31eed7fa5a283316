"""One object, cut out of its image."""

from collections.abc import Sequence

import numpy as np

from mmground.formats import rle


def crop(rgb: np.ndarray, box: Sequence[float], mask: rle.Rle | None = None) -> np.ndarray:
    """The pixels of its box as RGB, at least one; or those of its mask as RGBA."""
    if mask:
        is_inside, left, top = rle.decode(mask)
        part = rgb[top : top + is_inside.shape[0], left : left + is_inside.shape[1]]
        return np.dstack([part, is_inside * np.uint8(255)])
    corners, size = np.reshape(box, (2, 2)), np.array(rgb.shape[1::-1])
    first = np.floor(corners[0]).clip(0, size - 1).astype(int)
    last = np.ceil(corners[1]).clip(first + 1, size).astype(int)
    return rgb[first[1] : last[1], first[0] : last[0]]
