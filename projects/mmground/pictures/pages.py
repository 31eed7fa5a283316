"""The pages of a TIFF file, and the pictures of an animation such as a GIF."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from PIL import ExifTags, Image

# A camera's JPEG or HEIC may hold further images too, but those are its previews and depth maps.
_FORMATS = ("AVIF", "GIF", "PNG", "TIFF", "WEBP")
_PREVIEW_OR_MASK = 0b101  # the bits of a TIFF's NewSubfileType


def pages(image: Any) -> Iterator[Image.Image]:
    """Move an opened PIL image to each of its pages in turn. A TIFF's thumbnails, overviews and masks are none."""
    yield image
    for index in count(1) if image.format in _FORMATS else ():
        try:
            image.seek(index)
        except EOFError:
            return
        except (IndexError, KeyError, TypeError) as error:  # Pillow turns these into one kind only on the first page
            raise ValueError(f"page {index + 1} is damaged or cut short ({error})") from None
        if not getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            yield image


def seconds_shown(page: Image.Image, page_rate: float) -> float:
    """How long a page lasts: as its animation states, or else one of `page_rate` a second."""
    if page.format != "TIFF":
        page.load()  # which sets a WebP's duration
    return page.info.get("duration", 0) / 1000 or 1 / page_rate
