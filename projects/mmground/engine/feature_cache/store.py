"""A folder of half-precision tensors, one file for each key."""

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
from mmground.models.weights import weights_digest
from mmground.utils.cache import checksum, mark_used
from mmground.utils.files import atomic_path

LAYOUT_VERSION = 1


def digest(data: bytes) -> str:
    """The key of some content."""
    return hashlib.sha256(data).hexdigest()[:32]


def encoder_key(encoder: nn.Module, settings: Any) -> str:
    """A key that changes with the encoder's weights and with everything in `settings`."""
    return weights_digest(encoder, json.dumps([LAYOUT_VERSION, settings], sort_keys=True, default=repr))[:16]


def _checksum(tensors: Sequence[Tensor]) -> str:
    return " ".join(checksum([tensor.detach().numpy().tobytes()]) for tensor in tensors)


class FeatureStore:
    """Entries appear whole or not at all, so ranks can share a store and an interrupted fill can go on."""

    def __init__(self, folder: Path) -> None:
        self.folder = str(folder)

    def stored_keys(self) -> set[str]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return {name.removesuffix(".safetensors") for name in names}

    def claim(self, key: str) -> bool:
        """Mark an entry as used, and say if it is whole. One without a checksum need only have all of its bytes."""
        mark_used(f"{self.folder}/{key}.safetensors")
        try:
            with safe_open(f"{self.folder}/{key}.safetensors", "np") as file:
                stored = (file.metadata() or {}).get("crc32")
                return bool(file.keys()) and (stored is None or stored == _checksum(self.read(key)))
        except (OSError, SafetensorError, GroundingError):
            return False

    def write(self, key: str, tensors: Sequence[Tensor], source: str) -> None:
        """Store the features of `source`, which an error names."""
        halves = [tensor.to("cpu", torch.float16).contiguous() for tensor in tensors]
        if not all(tensor.isfinite().all() for tensor in halves):
            raise GroundingError(f"{source}: the encoder's output is not finite in half precision; turn the cache off")
        content = save({str(number): tensor for number, tensor in enumerate(halves)}, {"crc32": _checksum(halves)})
        try:
            with atomic_path(f"{self.folder}/{key}.safetensors") as path:
                path.write_bytes(content)
        except OSError as error:
            raise GroundingError(
                f"{Path(self.folder).parent}: cannot write the feature cache: {error.strerror}. Name a folder that "
                "can be written with MMGROUND_CACHE, or with `feature_cache.root` in a training config"
            ) from None

    def read(self, key: str) -> tuple[Tensor, ...]:
        path = f"{self.folder}/{key}.safetensors"
        try:
            with open(path, "rb") as file:
                tensors = load(file.read())
            return tuple(tensors[str(number)] for number in range(len(tensors)))
        except (OSError, SafetensorError, KeyError) as error:
            raise GroundingError(f"{path}: a damaged cache entry ({error}); the next run encodes it anew") from None
