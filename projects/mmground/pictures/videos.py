"""Reading a video's frames, and writing pictures as a video."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from mmground.errors import GroundingError
from mmground.files import atomic_path

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")


def frames(path: Path, every: int) -> Iterator[tuple[int, np.ndarray]]:
    """Every so many RGB frames with their numbers. A video that ends well before its stated length is an error."""
    video = cv2.VideoCapture(str(path.absolute()))
    try:
        stated, number = int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 0
        while video.grab():
            if number % every == 0 and (frame := video.retrieve()[1]) is not None:
                yield number, frame[..., ::-1]
            number += 1
    finally:
        video.release()
    if not number:
        raise GroundingError(f"{path}: not a video that OpenCV can read")
    if number < 0.95 * stated - 2:
        raise GroundingError(f"{path}: the video is cut short; only {number:,} of its {stated:,} frames could be read")


def frame_rate(path: Path) -> float:
    video = cv2.VideoCapture(str(path.absolute()))
    rate = video.get(cv2.CAP_PROP_FPS)
    video.release()
    return rate if rate > 0 else 25.0


def write_video(out: Path, pictures: Iterable[np.ndarray], rate: float) -> None:
    """An MP4 file of the first RGB picture's size, on white where a later one is smaller."""
    remaining = iter(pictures)
    first = next(remaining)
    height, width = (side + side % 2 for side in first.shape[:2])
    with atomic_path(out) as path:
        video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height))
        if not video.isOpened():
            raise GroundingError(f"{out}: this OpenCV cannot write MP4")
        for picture in itertools.chain([first], remaining):
            canvas, part = np.full((height, width, 3), 255, np.uint8), picture[:height, :width, ::-1]
            canvas[: part.shape[0], : part.shape[1]] = part
            video.write(canvas)
        video.release()
