"""The arithmetic of int8: scales, rounded weights, and the balance between channels."""

from dataclasses import dataclass

import numpy as np

from mmground.runtime.fast.calibration import Range


@dataclass
class Bytes:
    """A uint8 map whose channel c stands for (value - zero) * scale * balance[c]."""

    name: str
    scale: np.float32
    zero: np.uint8
    balance: np.ndarray

    @classmethod
    def covering(cls, name: str, limits: Range, balance: np.ndarray) -> "Bytes":
        low, high = min(float((limits.low / balance).min()), 0), max(float((limits.high / balance).max()), 0)
        scale = (high - low) / 255 or 1
        return cls(name, np.float32(scale), np.uint8(round(-low / scale)), balance)

    @property
    def parts(self) -> tuple[str, np.float32, np.uint8]:
        return self.name, self.scale, self.zero


def channel_balance(amplitude: np.ndarray, least: float, share: float = 0.5) -> np.ndarray:
    """What to divide channels by, so that a share of their spread, in the logarithm, moves into the next weights.

    This is SmoothQuant (Xiao et al., 2023). A channel counts as at least `least`: it may be quiet only by chance.
    """
    return (np.maximum(amplitude / (least or 1), 1) ** share).astype(np.float32)


def round_weights(weight: np.ndarray, limit: int, least_scale: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers within ±`limit`, and the scale of each row."""
    scale = np.maximum(np.abs(weight).reshape(len(weight), -1).max(1) / limit, np.maximum(least_scale, 1e-30))
    scale = scale.astype(np.float32)
    return np.rint(weight / scale.reshape(-1, *[1] * (weight.ndim - 1))).astype(np.int8), scale


def round_matrix(weight: np.ndarray, saturates: bool) -> tuple[np.ndarray, np.ndarray]:
    """`round_weights` with 8 bits. Where sums saturate, no pair of neighbours may pass 128, which costs little."""
    pairs = np.add.reduceat(weight, np.arange(0, weight.shape[1], 2), 1)
    return round_weights(weight, 127, np.abs(pairs).max(1) / 127 if saturates else 0)


def round_convolution(
    weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, source: Bytes, result: Bytes, limit: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The int8 weights, their scales and the int32 bias of a convolution whose input has that `mean`."""
    weight = weight * (source.balance / result.balance[:, None])[:, :, None, None]
    bias = bias.astype(np.float64) / result.balance
    # The bias is added in 32 bits, which a channel with next to no weights would overflow.
    rounded, scale = round_weights(weight, limit, np.abs(bias) / source.scale / 2**30)
    lost = weight.sum((2, 3)) - rounded.sum((2, 3)) * scale[:, None]
    bias += lost @ (mean / source.balance)  # what the rounding takes from an average input
    return rounded, scale, np.rint(bias / source.scale / scale).astype(np.int32)
