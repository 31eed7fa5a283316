"""Whether a record's boxes are in the frame that a viewer shows, or in the one that the camera stored."""

from functools import lru_cache

from mmground.errors import GroundingError
from mmground.formats.records import Record
from mmground.utils.images import image_size, unturned_size

SHOWN, STORED, EITHER = "shown", "stored", "either"


def fits(record: Record, size: tuple[int, int]) -> bool:
    return all(item["bbox"][2] <= size[0] + 1 and item["bbox"][3] <= size[1] + 1 for item in record["instances"])


def turned_sizes(path: str) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """The size as shown and as stored, of an image that can be read and that EXIF turns or mirrors."""
    try:
        return (image_size(path), stored) if (stored := unturned_size(path)) else None
    except GroundingError:
        return None


class Frames:
    """Tells which frame the boxes of a record fit. An image's header is read once for all its captions."""

    def __init__(self) -> None:
        self._sizes = lru_cache(maxsize=4096)(turned_sizes)

    def of(self, record: Record) -> str | None:
        """The frame that the boxes fit. None where nothing is in doubt: a stated size is checked against the image."""
        is_stated = record["width"] and record["height"]
        if is_stated or not record["instances"] or not (sizes := self._sizes(record["img_path"])):
            return None
        shown, stored = (fits(record, size) for size in sizes)
        return EITHER if shown and stored else SHOWN if shown else STORED if stored else None

    def fault(self, record: Record) -> str:
        """What to tell the user about a record whose boxes are, or may be, in the stored frame."""
        path, (width, height) = record["img_path"], image_size(record["img_path"])
        if self.of(record) == STORED:
            cause = f"the boxes fit only its unrotated frame; give them in the rotated one, which is {width}x{height}"
            return f"EXIF turns {path}, and {cause}"
        return (
            f"EXIF turns {path}, and the boxes fit both its frames; they must be in the rotated one. "
            f'Look with `mmground browse`, then confirm with "width": {width}, "height": {height}'
        )
