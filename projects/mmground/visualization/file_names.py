"""File names for pictures."""

import hashlib
import os
from pathlib import Path

import numpy as np
import regex
from PIL import Image

from mmground.utils.files import atomic_path


def picture_name(label: object, text: str, *identity: object, suffix: str = ".jpg") -> str:
    """The words of `label` and `text`, which no file system or shell gives a meaning to, then a hash.

    The hash is of all arguments, so two samples share a name only when all of those are equal.
    """
    digest = hashlib.sha256(ascii((label, text, *identity)).encode()).hexdigest()[:10]
    name = "_".join(filter(None, (_slug(str(label), 60), _slug(text, 80), digest))) + suffix
    return os.fsdecode(name.encode())  # which an ASCII locale can open too


def _slug(text: str, max_bytes: int) -> str:
    joined = "-".join(regex.findall(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}_]*", text))
    return joined.encode()[:max_bytes].decode(errors="ignore").rstrip("-")


def save_picture(picture: np.ndarray, path: str | os.PathLike[str]) -> Path:
    """Write an RGB array in the format that the suffix names."""
    with atomic_path(path) as temporary:
        Image.fromarray(picture).save(temporary, quality=92, subsampling=0)
    return Path(path)
