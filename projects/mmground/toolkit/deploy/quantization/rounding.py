"""The arithmetic of int8: scales, rounded weights, and the balance between channels."""

import numpy as np


def channel_balance(amplitude: np.ndarray, least: float, share: float = 0.5) -> np.ndarray:
    """What to divide channels by, so that a share of their spread, in the logarithm, moves into the next weights.

    This is SmoothQuant (Xiao et al., 2023). A channel counts as at least `least`: it may be quiet only by chance.
    """
    return (np.maximum(amplitude / (least or 1), 1) ** share).astype(np.float32)


def round_matrix(weight: np.ndarray, saturates: bool) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers within ±127, and the scale of each row.

    Without VNNI, x86 adds neighbouring products in 16 bits. They saturate unless the two weights' sum is within ±128,
    which takes far less precision than 7 bits would.
    """
    largest = np.abs(weight).max(1)
    if saturates:
        largest = np.maximum(largest, np.abs(np.add.reduceat(weight, np.arange(0, weight.shape[1], 2), 1)).max(1))
    scale = np.maximum(largest / 127, 1e-30).astype(np.float32)
    return np.rint(weight / scale[:, None]).astype(np.int8), scale
