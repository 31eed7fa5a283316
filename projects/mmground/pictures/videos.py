"""Reading a video's frames, and writing pictures as a video."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from mmground.errors import GroundingError
from mmground.files import atomic_path
from mmground.images import check_size

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")
# FFmpeg goes by content, and a playlist under a video's name would make it open other files and addresses.
_CONTAINERS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,ogg"


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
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
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise GroundingError(f"{path}: not a video, or one that is damaged or cut short ({error.strerror})") from None


def frames(path: Path, every: int) -> Iterator[tuple[int, np.ndarray]]:
    """Every so many RGB frames with their numbers, turned as a player shows them.

    A video that ends well before its stated length is an error. That goes by time, since a frame rate may vary.
    """
    with _opened(path) as (container, stream):
        stated = (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg shortens a cut file's duration, but not its count of frames
            stated = max(stated, float(stream.frames * stream.time_base))
        number, reached, pause = 0, 0.0, 0.0
        for packet in container.demux():
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((start + (packet.duration or 0)) * packet.time_base)
                reached, pause = max(reached, end), max(pause, end - reached if reached else 0)
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                if number % every == 0:
                    yield number, np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                number += 1
    if not number:
        raise GroundingError(f"{path}: the video has no frame that FFmpeg can read")
    if reached + 2 * pause < 0.95 * stated:
        raise GroundingError(f"{path}: the video is cut short; only {reached:.1f} of its {stated:.1f} s could be read")


def frame_rate(path: Path) -> float:
    """The mean rate, from the times of the frames."""
    with _opened(path) as (container, stream):
        times = [packet.pts for packet in container.demux(stream) if packet.pts is not None]
        seconds = (max(times) - min(times)) * stream.time_base if times else 0
        return float((len(times) - 1) / seconds if seconds else stream.guessed_rate or 25)


def write_video(out: Path, pictures: Iterable[np.ndarray], rate: float) -> None:
    """An H.264 MP4 file of the first RGB picture's size, on white where a later one is smaller."""
    remaining = iter(pictures)
    first = next(remaining)
    height, width = (side + side % 2 for side in first.shape[:2])
    with atomic_path(out) as path, path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for picture in itertools.chain([first], remaining):
            canvas, part = np.full((height, width, 3), 255, np.uint8), picture[:height, :width]
            canvas[: part.shape[0], : part.shape[1]] = part
            container.mux(stream.encode(av.VideoFrame.from_ndarray(canvas, format="rgb24")))
        container.mux(stream.encode())
