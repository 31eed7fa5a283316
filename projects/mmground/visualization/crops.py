"""One thing, cut out of its image."""

import numpy as np

from mmground.formats import rle
from mmground.visualization.panels import Finding


def crop(rgb: np.ndarray, found: Finding) -> np.ndarray:
    """The pixels of its box as RGB, at least one; or those of its mask as RGBA."""
    if found.mask:
        is_inside, left, top = rle.decode(found.mask)
        part = rgb[top : top + is_inside.shape[0], left : left + is_inside.shape[1]]
        return np.dstack([part, is_inside * np.uint8(255)])
    corners, size = np.reshape(found.box or (), (2, 2)), np.array(rgb.shape[1::-1])
    first = np.floor(corners[0]).clip(0, size - 1).astype(int)
    last = np.ceil(corners[1]).clip(first + 1, size).astype(int)
    return rgb[first[1] : last[1], first[0] : last[0]]
