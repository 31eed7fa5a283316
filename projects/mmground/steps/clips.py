"""From queries of videos, or of images in order, to a query for each frame."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError
from mmground.files import PathLike
from mmground.pictures.videos import frame_rate, frames, is_video
from mmground.runtime.queries import Clip, Photo, Query, list_images
from mmground.steps.options import Steps

OnBad = Callable[[Query, GroundingError], None] | None


def frame_order(path: PathLike) -> list[list[Any]]:
    """A key that keeps a folder's files together, with frame9 before frame10."""
    parts = (re.split(r"([0-9]+)", part) for part in os.path.split(path))
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(pieces)] for pieces in parts]


def in_frame_order(inputs: Any) -> Any:
    """A folder as its frames. Anything else has its order already."""
    is_folder = isinstance(inputs, (str, os.PathLike)) and os.path.isdir(inputs)
    return sorted(list_images(inputs), key=frame_order) if is_folder else inputs  # type: ignore[arg-type]


def _place(query: Query) -> tuple[str | None, Photo | None]:
    """Equal for the neighbouring queries of one clip."""
    path = query.photo.path
    return (None, None) if path is None else (path, query.photo) if is_video(path) else (os.path.dirname(path), None)


def by_frame(queries: Iterable[Query], steps: Steps, on_bad: OnBad, as_frames: bool) -> Iterator[Query]:
    """Each video's queries for each of its frames. `as_frames` takes the images of a folder or a list so too."""
    for (path, video), own in groupby(queries, _place):
        if video is not None:
            asked = list(own)
            try:
                yield from _of_video(Path(str(path)), asked, steps.every)
            except GroundingError as error:
                if on_bad is None:
                    raise
                on_bad(asked[0], error)
        else:
            yield from _of_images(path, own, steps) if as_frames else own  # noqa: B031


def _at(query: Query, clip: Clip, number: int, time: float, **more: Any) -> Query:
    return replace(query, clip=clip, metainfo={**query.metainfo, "frame": number, "time": time, **more})


def _of_video(path: Path, asked: list[Query], every: int) -> Iterator[Query]:
    rate = frame_rate(path) / every
    clip = Clip(asked[0].photo.path, f"{path.resolve()} {path.stat().st_size}", rate)
    for number, time, rgb in frames(path, every):
        photo = Photo(rgb)
        photo.name = f"{path}, frame {number}"
        yield from (_at(replace(query, photo=photo), clip, number, time, img_path=clip.path) for query in asked)


def _of_images(folder: str | None, queries: Iterable[Query], steps: Steps) -> Iterator[Query]:
    clip, photos = None, enumerate(groupby(queries, lambda query: query.photo))
    for number, (photo, asked) in islice(photos, 0, None, steps.every):
        if clip is None:
            key = photo.key if photo.path is None else os.path.abspath(photo.path)
            clip = Clip(None if folder is None else os.path.abspath(folder), key, steps.frame_rate / steps.every)
        yield from (_at(query, clip, number, round(number / steps.frame_rate, 6)) for query in asked)
