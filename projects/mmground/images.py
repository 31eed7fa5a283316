"""Reading photographs as a viewer shows them: EXIF-rotated, 8-bit RGB."""

import hashlib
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
def _reported(name: object) -> Iterator[None]:
    """Turn the many ways in which Pillow fails into one message."""
    try:
        yield
    except GroundingError:
        raise
    except FileNotFoundError:
        raise GroundingError(f"{name}: the image does not exist") from None
    except UnidentifiedImageError:
        raise GroundingError(f"{name}: not an image that Pillow can read") from None
    except Image.DecompressionBombError:
        raise GroundingError(f"{name}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise GroundingError(f"{name}: cannot read the image: {error}") from None


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    with _reported(path):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            _check_header(image, path)
            yield image


def _check_header(image: Image.Image, name: object) -> None:
    if image.format == "EPS":
        raise GroundingError(f"{name}: PostScript is a program, and is not run; save the picture as PNG or JPEG")
    check_size(image.width, image.height, name)


def check_size(width: int, height: int, name: object) -> None:
    """Refuse an image without pixels, or with more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise GroundingError(f"{name}: {width}x{height} is past the limit of {MAX_PIXELS:,} pixels")
    if width * height == 0:
        raise GroundingError(f"{name}: the image is empty ({width}x{height})")


def check_stated_size(stated: tuple[int | None, int | None], width: int, height: int, name: object) -> None:
    """Refuse an image whose annotations were made for another (width, height)."""
    if (size := f"{stated[0] or width}x{stated[1] or height}") != f"{width}x{height}":
        raise GroundingError(f"{name} is {width}x{height} after EXIF rotation, but its boxes are given for {size}")


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """(width, height) after EXIF rotation, read from the header."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        width, height = image.size
        if tags := getattr(image, "tag_v2", None):  # for a TIFF, some versions of Pillow report the rotated size
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        return (height, width) if turned else (width, height)


def image_digest(path: str | os.PathLike[str]) -> str:
    """A hash of an image file's bytes. Its header is checked first; no pixel is decoded."""
    digest = hashlib.sha256()
    with _opened(path), open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def pixel_digest(pixels: np.ndarray) -> str:
    """A hash of an array's shape and values."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()


def to_rgb(image: Image.Image, name: object = "the image") -> np.ndarray:
    """An (H, W, 3) uint8 array, EXIF-rotated, with transparent parts on white. `name` is for messages."""
    _check_header(image, name)
    with _reported(name):
        image.load()  # a TIFF turns itself as it loads
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image) or image
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "F":
            image = Image.fromarray(floats_to_bytes(np.asarray(image), name))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def floats_to_bytes(pixels: np.ndarray, name: object) -> np.ndarray:
    """Pixels from 0 to 1 as uint8."""
    low, high = pixels.min(), pixels.max()
    if not (low >= 0 and high <= 1):
        raise GroundingError(f"{name}: floating-point pixels must lie from 0 to 1, and these go from {low} to {high}")
    return np.rint(pixels * 255).astype(np.uint8)


def read_rgb(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a file with `to_rgb`."""
    with _opened(path) as image:
        return to_rgb(image, path)
