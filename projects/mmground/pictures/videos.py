"""Reading a video's frames, and writing pictures as a video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from mmground.errors import GroundingError
from mmground.files import PathLike, atomic_path
from mmground.images import check_size

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")
# FFmpeg goes by content, and a playlist under a video's name would make it open other files and addresses.
_CONTAINERS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,ogg"
# FFmpeg's threads outlive a video, and a process forked later, such as a data loader's, hangs when it frees them.
_THREADS = 1


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds from the first
    rgb: np.ndarray


def is_video(path: PathLike) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES and not Path(path).is_dir()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    if not path.exists():
        raise GroundingError(f"{path}: there is no such file")
    try:
        options = {"format_whitelist": _CONTAINERS}
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise GroundingError(f"{path}: the file holds no video that FFmpeg can read")
            check_size(stream.width, stream.height, path)
            stream.thread_count = _THREADS
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise GroundingError(f"{path}: not a video, or one that is damaged or cut short ({error.strerror})") from None


def frames(path: Path, every: int) -> Iterator[Frame]:
    """Every so many frames, turned as a player shows them.

    A video that ends well before its stated length is an error. That goes by time, since a frame rate may vary.
    """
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
                    rgb = np.rot90(frame.to_ndarray(format="rgb24", threads=_THREADS), round(frame.rotation / 90))
                    yield Frame(number, round(time - first, 6), rgb)
                number += 1
    if not number:
        raise GroundingError(f"{path}: the video has no frame that FFmpeg can read")
    if reached + 2 * pause < 0.95 * stated:
        raise GroundingError(f"{path}: the video is cut short; only {reached:.1f} of its {stated:.1f} s could be read")


def frame_count(path: Path) -> int:
    """Without decoding them."""
    with _opened(path) as (container, stream):
        return sum(packet.size > 0 for packet in container.demux(stream))


def frame_rate(path: Path) -> float:
    """The mean rate, from the times of the frames."""
    with _opened(path) as (container, stream):
        times = [packet.pts for packet in container.demux(stream) if packet.pts is not None]
        seconds = (max(times) - min(times)) * stream.time_base if times else 0
        return float((len(times) - 1) / seconds if seconds else stream.guessed_rate or 25)


@contextmanager
def video_writer(out: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds an RGB picture to an H.264 MP4 file, as browsers play it.

    The video has the first picture's size, and is white where a later one is smaller.
    """
    with atomic_path(out) as path, path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(max(rate, 0.1)).limit_denominator(1001), {"preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = 0, 0, "yuv420p", _THREADS

        def add(picture: np.ndarray) -> None:
            if not stream.width:
                stream.height, stream.width = (side + side % 2 for side in picture.shape[:2])
            canvas = np.full((stream.height, stream.width, 3), 255, np.uint8)
            part = picture[: stream.height, : stream.width]
            canvas[: part.shape[0], : part.shape[1]] = part
            container.mux(stream.encode(av.VideoFrame.from_ndarray(canvas, format="rgb24")))

        yield add
        container.mux(stream.encode())
