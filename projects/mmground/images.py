"""Reading photographs as a viewer shows them: EXIF-rotated, 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmground.errors import GroundingError

MAX_PIXELS = 120_000_000
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that exchange width and height


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            _check_size(image, str(path))
            yield image
    except FileNotFoundError:
        raise GroundingError(f"{path}: the image does not exist") from None
    except UnidentifiedImageError:
        raise GroundingError(f"{path}: not an image that Pillow can read") from None
    except Image.DecompressionBombError:
        raise GroundingError(f"{path}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except OSError as error:
        raise GroundingError(f"{path}: cannot read the image: {error}") from None


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise GroundingError(f"{name}: {image.width}x{image.height} is past the limit of {MAX_PIXELS:,} pixels")


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """(width, height) after EXIF rotation, read from the header."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def to_rgb(image: Image.Image) -> np.ndarray:
    """An (H, W, 3) uint8 array, EXIF-rotated, with transparent parts on white."""
    _check_size(image, "the image")
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def read_rgb(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a file with `to_rgb`."""
    with _opened(path) as image:
        return to_rgb(image)
