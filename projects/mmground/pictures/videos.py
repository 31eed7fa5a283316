"""Reading the frames of a video, or the pages of an image as frames, and writing pictures as a video.

PyAV is imported when a video is met, so that photographs need no FFmpeg.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmground.errors import GroundingError
from mmground.utils.files import PathLike, atomic_path
from mmground.utils.images import check_size, integers_to_bytes, open_image, to_rgb

# A camera's JPEG or HEIC may hold further images too, but those are its previews and depth maps.
_PAGED_FORMATS = ("AVIF", "GIF", "PNG", "TIFF", "WEBP")
_PREVIEW_OR_MASK = 0b101  # the bits of a TIFF's NewSubfileType
PAGE_RATE = 25.0  # per second, of pages that state no times
# A file of such a name that cannot be read is reported as a bad video, and not left out as some other file.
VIDEO_SUFFIXES = (".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")
# FFmpeg gets the opened file, and may open nothing itself: a playlist would lead it to other files and addresses.
_ALLOWED = {
    "format_whitelist": "asf,avi,dv,flv,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe",
    "protocol_whitelist": "none",
}
# FFmpeg's threads outlive a video, and a process forked later, such as a data loader's, hangs when it frees them.
_THREADS = 1
_BT601 = 6  # the tag of the matrix by which FFmpeg converts RGB


def pages(image: Any) -> Iterator[Image.Image]:
    """Move an opened PIL image to each of its pages in turn. A TIFF's thumbnails, overviews and masks are none."""
    yield image
    for index in count(1) if image.format in _PAGED_FORMATS else ():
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


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds from the first
    rgb: np.ndarray


def kind_of(path: PathLike) -> str | None:
    """What a file holds: an "image", a TIFF's "pages", an "animation" or a "video". None for anything else."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return _kind(os.path.abspath(path), status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=2**16)
def _kind(path: str, *_status: int) -> str | None:
    kind = None
    with suppress(GroundingError), open_image(path) as image:
        if image.format != "MPEG":  # of which Pillow knows the header alone
            kind = "pages" if image.format == "TIFF" else "animation"  # also where the second page is damaged
            return kind if any(number for number, _ in enumerate(pages(image))) else "image"
    if kind is None:
        with suppress(GroundingError), _opened(Path(path)):
            return "video"
    return kind


def is_video(path: PathLike) -> bool:
    """Whether a file is read as frames, by its content. Only where that cannot be read does its name decide."""
    if kind := kind_of(path):
        return kind != "image"
    return Path(path).suffix.lower() in VIDEO_SUFFIXES and not os.path.isdir(path)


def _has_pages(path: Path) -> bool:
    return kind_of(path) in ("pages", "animation")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    import av

    if not path.exists():
        raise GroundingError(f"{path}: there is no such file")
    # Before version 19, which needs Python 3.11, a title that is not UTF-8 is an error by default.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with path.open("rb") as file, av.open(file, "r", container_options=dict(_ALLOWED), **lenient) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None or stream.disposition & stream.disposition.attached_pic:
                raise GroundingError(f"{path}: the file holds no video that FFmpeg can read")
            check_size(stream.codec_context.width, stream.codec_context.height, path)
            stream.codec_context.thread_count = _THREADS
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise GroundingError(f"{path}: not a video, or one that is damaged or cut short ({error.strerror})") from None


def frames(path: Path, every: int, page_rate: float = PAGE_RATE) -> Iterator[Frame]:
    """One in `every` frames of a file that `is_video`, as a player shows them."""
    return _page_frames(path, every, page_rate) if _has_pages(path) else _video_frames(path, every)


def _page_frames(path: Path, every: int, page_rate: float) -> Iterator[Frame]:
    with open_image(path) as image:
        time = 0.0
        for number, page in enumerate(pages(image)):
            if number % every == 0:
                yield Frame(number, round(time, 6), to_rgb(page, f"{path}, frame {number}"))
            time += seconds_shown(page, page_rate)


def _video_frames(path: Path, every: int) -> Iterator[Frame]:
    """A video that ends well before its stated length is an error. That goes by time, since a frame rate may vary."""
    import av

    with _opened(path) as (container, stream):
        stated = (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg shortens a cut file's duration, but not its count of frames
            stated = max(stated, float(stream.frames * stream.time_base))
        number, reached, pause, first = 0, 0.0, 0.0, 0.0
        for packet in container.demux():
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((start + (packet.duration or 0)) * packet.time_base)
                reached, pause = max(reached, end), max(pause, end - reached if reached else 0)
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                time = float(number / (stream.guessed_rate or 25)) if frame.pts is None else frame.time
                first = first if number else time
                if number % every == 0:
                    yield Frame(number, round(time - first, 6), _as_shown(frame, stream.sample_aspect_ratio or 1, path))
                number += 1
    if not number:
        raise GroundingError(f"{path}: the video has no frame that FFmpeg can read")
    if reached + 2 * pause < 0.95 * stated:
        raise GroundingError(f"{path}: the video is cut short; only {reached:.1f} of its {stated:.1f} s could be read")


def _as_shown(frame: Any, pixel_aspect: Fraction | int, path: Path) -> np.ndarray:
    """A frame as RGB with square pixels, turned and mirrored by its display matrix."""
    from av.sidedata.sidedata import SideDataContainer

    width = round(frame.width * pixel_aspect)
    check_size(width, frame.height, path)
    options = {"width": width, "interpolation": "BICUBIC" if width != frame.width else None, "threads": _THREADS}
    if frame.format.name.startswith("gray16"):
        rgb = np.dstack([integers_to_bytes(frame.to_ndarray(format="gray16le", **options))] * 3)
    else:
        rgb = frame.to_ndarray(format="rgb24", **options)
    # `frame.side_data` would keep the frame alive in a cycle.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return rgb
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    if abs(b) > abs(a):
        rgb, a, d = rgb.swapaxes(0, 1), c, b
    return rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def frame_count(path: Path) -> int:
    """How many frames a file has. A video's are counted without decoding them."""
    if _has_pages(path):
        with open_image(path) as image:
            return sum(1 for _ in pages(image))
    with _opened(path) as (container, stream):
        return sum(packet.size > 0 for packet in container.demux(stream))


def frame_rate(path: Path, page_rate: float = PAGE_RATE) -> float:
    """The mean rate, from the times of the frames."""
    if _has_pages(path):
        with open_image(path) as image:
            return float(1 / np.mean([seconds_shown(page, page_rate) for page in pages(image)]))
    with _opened(path) as (container, stream):
        times = [packet.pts for packet in container.demux(stream) if packet.pts is not None]
        seconds = (max(times) - min(times)) * stream.time_base if times else 0
        return float((len(times) - 1) / seconds if seconds else stream.guessed_rate or 25)


@contextmanager
def video_writer(out: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds an RGB picture to an H.264 MP4 file, as browsers play it.

    The video has the first picture's size. A larger one is scaled to fit, and around a smaller one it is white.
    """
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

    with atomic_path(out) as path:
        container = av.open(f"file:{path}", "w", format="mp4")
        stream = container.add_stream("h264", Fraction(max(rate, 0.1)).limit_denominator(1001), {"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.thread_count = 0, 0, "yuv420p", _THREADS
        # Without tags a player guesses the matrix by the size. BT.601 is also right in those that ignore them.
        codec.colorspace, codec.color_range = _BT601, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

        def add(picture: np.ndarray) -> None:
            if not codec.width:
                codec.height, codec.width = (side + side % 2 for side in picture.shape[:2])
            canvas, image = Image.new("RGB", (codec.width, codec.height), "white"), Image.fromarray(picture)
            fits = image.width <= canvas.width and image.height <= canvas.height
            canvas.paste(image if fits else ImageOps.contain(image, canvas.size))
            with writing_to(out.parent):
                container.mux(stream.encode(av.VideoFrame.from_image(canvas)))

        try:
            yield add
            with writing_to(out.parent):
                container.mux(stream.encode())
                container.close()
        finally:
            with suppress(OSError):  # the first error is the one to tell
                container.close()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a full disk, or any other failure to write, into a `GroundingError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise GroundingError(f"{folder}: cannot write the pictures: {error.strerror or error}") from None
