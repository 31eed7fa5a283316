"""Which images are so alike that they must stay on one side of a split. Only names and equal bytes tell."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from mmground.formats.records import rows_by_key
from mmground.utils.images import image_digest, read_rgb

STRETCHES = 5  # of a video that has to be divided
_ADDED = re.compile(r"^[0-9a-f]{8}-|(?:_[a-z]+)?\.rf\.[0-9a-z]+$")  # by Label Studio; by Roboflow, to each variant
_VIDEO = r"[._-](?:mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|mts|m2ts|ts|3gp|flv|ogv|mxf|gif|tiff?)"
_FRAMES = (
    re.compile(rf"(.*{_VIDEO}(?:[-_]\w+?)??)[-_#]\D{{0,6}}(\d+)"),  # clip_mp4_000050, Roboflow's clip_mp4-12
    re.compile(r"((?:.*[^a-z])?)frame[-_ ]?(\d+)"),  # frame_000050 of CVAT, clip_frame50
)


def plain_stem(path: str) -> str:
    """An image's name, without what tools add to it on the way through."""
    return _ADDED.sub("", PurePath(path).stem.lower())


def video_frame(path: str) -> tuple[str, int] | None:
    """The video of which this image is a frame, and its number there."""
    stem, folder = plain_stem(path), PurePath(os.path.abspath(path)).parent
    if folder.name == "img1" and stem.isdecimal():  # MOTChallenge
        return folder.parent.name, int(stem)
    found = next(filter(None, (pattern.fullmatch(stem) for pattern in _FRAMES)), None)
    return (found[1] or folder.name, int(found[2])) if found else None


def image_groups(paths: Iterable[str], fewest: int = 1) -> dict[str, str]:
    """Each path's group: its video, or else the image with its copies. A group's name does not depend on its folder.

    Where that gives fewer than `fewest` groups, each video is cut into stretches of consecutive frames.
    """
    file_of = _first_copies(set(paths))
    frame_of = {file: video_frame(file) for file in set(file_of.values())}
    names = {file: f"{frame[0]}/" if frame else plain_stem(file) for file, frame in frame_of.items()}
    for name, files in _files_by_name(names).items():
        if not name.endswith("/"):  # two folders may each have their own 1.jpg
            folders = sorted({os.path.dirname(file) for file in files})
            names |= {file: name + "+" * folders.index(os.path.dirname(file)) for file in files}
    if len(set(names.values())) < fewest:
        for name, files in _files_by_name(names).items():
            if name.endswith("/"):
                in_order = enumerate(sorted(files, key=lambda file: frame_of[file] or ()))
                names |= {file: f"{name}{STRETCHES * place // len(files)}" for place, file in in_order}
    return {path: names[file] for path, file in file_of.items()}


def _files_by_name(names: dict[str, str]) -> dict[str, list[str]]:
    files = sorted(names)
    return {name: [files[row] for row in rows] for name, rows in rows_by_key(map(names.get, files)).items()}


def _first_copies(paths: set[str]) -> dict[str, str]:
    """For each path, the first one by name whose file has the same bytes. Only files of equal size are read.

    A picture of one colour is a placeholder, and no copy of a photograph.
    """
    first = dict[str, str]()
    real = {path: first.setdefault(os.path.realpath(path), path) for path in sorted(paths)}
    sizes = {file: os.path.getsize(file) for file in first.values() if os.path.isfile(file)}
    counts, first = Counter(sizes.values()), {}
    copies = {
        file: first.setdefault(image_digest(file), file) for file, size in sizes.items() if size and counts[size] > 1
    }
    originals = {original for file, original in copies.items() if file != original}
    blank = {file for file in originals if not np.ptp(read_rgb(file), axis=(0, 1)).any()}
    return {path: file if copies.get(file) in blank else copies.get(file, file) for path, file in real.items()}
