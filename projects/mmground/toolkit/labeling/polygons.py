"""A mask as one polygon, for the formats that take no other kind."""

import numpy as np

from mmground.formats import rle

_TOLERANCE = 0.7  # pixels by which an outline may be simplified
_SPECK = 0.01  # of the largest part: smaller parts and holes are left out


def outline(mask: rle.Rle) -> np.ndarray:
    """(N, 2) x and y, along the edges of the pixels. Further parts and holes are joined on by bridges of no width."""
    import cv2  # slow to import, as is scipy
    from scipy.spatial import KDTree

    is_inside, left, top = rle.decode(mask)
    doubled = np.pad(is_inside.repeat(2, 0).repeat(2, 1), 2).astype(np.uint8)  # its contours can be moved to the edges
    contours = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    rings = sorted(((ring + 1) // 2 - 1 for ring in contours), key=cv2.contourArea, reverse=True)
    rings = [ring for ring in rings if cv2.contourArea(ring) >= _SPECK * cv2.contourArea(rings[0])]
    pairs = ((ring, cv2.approxPolyDP(ring, _TOLERANCE, True)) for ring in rings)
    points, *others = ((simple if len(simple) > 3 else ring)[:, 0] for ring, simple in pairs)
    for ring in others:
        distances, nearest = KDTree(points).query(ring)
        start = int(distances.argmin())
        at = nearest[start]
        points = np.concatenate([points[: at + 1], ring[start:], ring[: start + 1], points[at:]])
    return points + np.array([left, top])
