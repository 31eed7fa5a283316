"""A folder of half-precision tensors, one file for each key."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.files import atomic_path
from mmground.models.weights import weights_digest

LAYOUT_VERSION = 1


def digest(data: bytes) -> str:
    """The key of some content."""
    return hashlib.sha256(data).hexdigest()[:32]


def encoder_key(encoder: nn.Module, settings: Any) -> str:
    """A key that changes with the encoder's weights and with everything in `settings`."""
    return weights_digest(encoder, json.dumps([LAYOUT_VERSION, settings], sort_keys=True, default=repr))[:16]


class FeatureStore:
    """Entries appear whole or not at all, so ranks can share a store and an interrupted fill can go on."""

    def __init__(self, folder: Path) -> None:
        self.folder = str(folder)
        folder.mkdir(parents=True, exist_ok=True)

    def stored_keys(self) -> set[str]:
        return {name.removesuffix(".safetensors") for name in os.listdir(self.folder)}

    def claim(self, key: str) -> bool:
        """Mark an entry as used, and say if it has a sound header and all of its bytes, as after a crash it may not."""
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(f"{self.folder}/{key}.safetensors")
        try:
            with safe_open(f"{self.folder}/{key}.safetensors", "np") as file:
                return bool(file.keys())
        except (OSError, SafetensorError):
            return False

    def write(self, key: str, tensors: Sequence[Tensor], source: str) -> None:
        """Store the features of `source`, which an error names."""
        halves = {str(number): tensor.to("cpu", torch.float16).contiguous() for number, tensor in enumerate(tensors)}
        if not all(tensor.isfinite().all() for tensor in halves.values()):
            raise GroundingError(f"{source}: the encoder's output is not finite in half precision; turn the cache off")
        with atomic_path(f"{self.folder}/{key}.safetensors") as path:
            path.write_bytes(save(halves))

    def read(self, key: str) -> tuple[Tensor, ...]:
        path = f"{self.folder}/{key}.safetensors"
        try:
            with open(path, "rb") as file:
                tensors = load(file.read())
        except (OSError, SafetensorError) as error:
            raise GroundingError(f"{path}: a damaged cache entry ({error}); the next run encodes it anew") from None
        return tuple(tensors[str(number)] for number in range(len(tensors)))
