"""Reading photographs as a viewer shows them: EXIF-rotated, 8-bit RGB."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmground.errors import GroundingError, ImageError
from mmground.utils.files import file_digest

pi_heif.register_heif_opener()

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that exchange width and height


@contextmanager
def _reported(name: object) -> Iterator[None]:
    """Turn the many ways in which Pillow fails into one message."""
    try:
        yield
    except GroundingError:
        raise
    except FileNotFoundError:
        raise ImageError(f"{name}: the image does not exist") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name}: not an image that Pillow can read") from None
    except Image.DecompressionBombError:
        raise ImageError(f"{name}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise ImageError(f"{name}: there is not enough memory to read the image") from None
    except Exception as error:  # damaged metadata can raise nearly any kind
        raise ImageError(f"{name}: cannot read the image: {error}") from None


@contextmanager
def open_image(path: Any, name: object = None) -> Iterator[Image.Image]:
    """A file as a PIL image whose header is checked. Whatever fails while it is open raises an `ImageError`."""
    name = name or path
    with _reported(name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            _check_header(image, name)
            yield image


def _check_header(image: Image.Image, name: object) -> None:
    if image.format == "EPS":
        raise ImageError(f"{name}: PostScript is a program, and is not run; save the picture as PNG or JPEG")
    check_size(image.width, image.height, name)


def check_size(width: int, height: int, name: object) -> None:
    """Refuse an image without pixels, or with more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ImageError(f"{name}: {width}x{height} is past the limit of {MAX_PIXELS:,} pixels")
    if width * height == 0:
        raise ImageError(f"{name}: the image is empty ({width}x{height})")


def check_stated_size(stated: tuple[int | None, int | None], width: int, height: int, name: object) -> None:
    """Refuse an image whose annotations were made for another (width, height)."""
    if (size := f"{stated[0] or width}x{stated[1] or height}") != f"{width}x{height}":
        raise ImageError(f"{name} is {width}x{height} after EXIF rotation, but its boxes are given for {size}")


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """(width, height) after EXIF rotation, read from the header."""
    with open_image(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        width, height = image.size
        if tags := getattr(image, "tag_v2", None):  # for a TIFF, some versions of Pillow report the rotated size
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        return (height, width) if turned else (width, height)


def unturned_size(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """(width, height) as stored, of an image that EXIF turns or mirrors; None for any other."""
    with open_image(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image_size(path)
    return None if orientation in (0, 1) else (height, width) if orientation in _QUARTER_TURNS else (width, height)


def image_digest(path: str | os.PathLike[str]) -> str:
    """A hash of an image file's bytes. Its header is checked first; no pixel is decoded."""
    with open_image(path):
        return file_digest(path)


def pixel_digest(pixels: np.ndarray) -> str:
    """A hash of an array's shape and values."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()


def decoder_version(path: str | os.PathLike[str]) -> str:
    """What a cache adds to a file's bytes in its key, so that no features of other pixels are found there."""
    with open_image(path) as image:
        return " wide 2" if is_wide(image) else ""


def is_wide(image: Any) -> bool:
    """Whether an image has integers of more than 8 bits. Pillow forgets that of a colour image as it loads it."""
    if image.mode not in ("RGB", "RGBA"):
        return image.mode.startswith("I")
    tiles = getattr(image, "tile", None) or ()
    if image.format == "TIFF":
        return bool(tiles) and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format in ("PNG", "PPM") and any(re.search(r";16B|\b65535\b", str(tile[3])) for tile in tiles)


def to_rgb(image: Image.Image, name: object = "the image") -> np.ndarray:
    """An (H, W, 3) uint8 array, EXIF-rotated, with transparent parts on white. `name` is for messages."""
    _check_header(image, name)
    with _reported(name):
        if is_wide(image) and not image.mode.startswith("I"):
            image = _wide_colours(image)
        image.load()  # a TIFF turns itself as it loads
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image) or image
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
            image = Image.fromarray(integers_to_bytes(np.asarray(image)))
        elif image.mode == "F":
            image = Image.fromarray(floats_to_bytes(np.asarray(image), name))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _wide_colours(image: Any) -> Image.Image:
    """The current page of a 16-bit colour file, read by OpenCV: Pillow keeps the high byte, where 12 bits are dark."""
    import cv2  # slow to import

    if image.fp is None:
        raise ValueError("its file is closed")
    image.fp.seek(0)
    content, page = image.fp.read(), image.tell()
    (twin := Image.open(io.BytesIO(content))).seek(page)  # loading the caller's image would hide its depth next time
    if getattr(twin, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:  # OpenCV scrambles these
        if twin.info["compression"] == "raw" or np.asarray(twin)[..., :3].max() < 64:
            raise ValueError("its 16-bit colours are stored plane by plane; save it with interleaved colours")
        return twin
    try:
        (bgr,) = cv2.imdecodemulti(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED, range=(page, page + 1))[1]
    except (cv2.error, ValueError):
        raise ValueError("it is damaged or cut short") from None
    channels = [2, 1, 0, 3] if twin.has_transparency_data and bgr.shape[2] == 4 else [2, 1, 0]
    result = Image.fromarray(integers_to_bytes(bgr[..., channels]))
    if twin.format == "PNG":  # OpenCV has turned a TIFF
        result.info["exif"] = twin.getexif().tobytes()
    return result


def integers_to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Wide pixels, (H, W) or (H, W, C), as uint8.

    Cameras store 8, 10, 12 or 14 bits in 16 or 32, so the depth goes by the largest value. A grey image whose least
    value is negative, or more than half of its largest, holds measurements such as temperatures. It is stretched from
    black to white. That leaves out 0 and 65,535, which mark a dead pixel or no data.
    """
    if pixels.ndim == 3 and pixels.shape[2] == 4:
        return np.dstack([integers_to_bytes(pixels[..., :3]), _by_depth(pixels[..., 3])])
    if pixels.ndim == 2 or (pixels == pixels[..., :1]).all():
        measured = pixels[(pixels != 0) & (pixels != 65535)]
        low, high = (int(measured.min()), int(measured.max())) if measured.size else (0, 0)
        if low < high and (low < 0 or (high > 255 and low > high / 2)):
            return np.rint((pixels.clip(low, high).astype(float) - low) * (255 / (high - low))).astype(np.uint8)
    return _by_depth(pixels)


def _by_depth(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels.clip(0)
    bits = int(pixels.max()).bit_length()
    return (pixels >> max(bits + bits % 2 - 8, 0)).astype(np.uint8)


def floats_to_bytes(pixels: np.ndarray, name: object) -> np.ndarray:
    """Pixels from 0 to 1 as uint8."""
    low, high = pixels.min(), pixels.max()
    if not (low >= 0 and high <= 1):
        raise ImageError(f"{name}: floating-point pixels must lie from 0 to 1, and these go from {low} to {high}")
    return np.rint(pixels * 255).astype(np.uint8)


def read_rgb(path: str | os.PathLike[str] | bytes, name: object = None) -> np.ndarray:
    """Read a file, or its bytes, with `to_rgb`. A JPEG may lack its end marker, but none of its picture."""
    name, is_bytes = name or path, isinstance(path, bytes)
    with open_image(io.BytesIO(path) if isinstance(path, bytes) else path, name) as image:
        try:
            return to_rgb(image, name)
        except ImageError as error:
            if image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
            content: Any = path if is_bytes else Path(os.fsdecode(path)).read_bytes()
            first, second = (
                to_rgb(Image.open(io.BytesIO(content + fill * 64 + b"\xff\xd9")), name) for fill in (b"\x00", b"\xaa")
            )
            if not np.array_equal(first, second):  # what follows the file's end shows, so the picture is not whole
                raise
            return first


def grid_size(width: int, height: int, long_side: int, min_short_side: int, step: int) -> tuple[int, int]:
    """The (width, height) that `ResizeToGrid` gives an image."""
    short = max(min_short_side, step * int(long_side * min(width, height) / max(width, height) / step + 0.5))
    return (long_side, short) if width >= height else (short, long_side)
