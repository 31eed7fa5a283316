"""Labelling folders of photographs and videos with a list of classes."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmground.apis.progress import partial_file
from mmground.errors import GroundingError, warn
from mmground.formats.class_lists import class_caption
from mmground.formats.labelling.common import LabelledImage, Shape, files_in
from mmground.formats.labelling.writers import FOLDER_FORMATS, WRITERS, Labels
from mmground.images import read_rgb
from mmground.pictures import Finding, Panel, draw_panels, save_picture
from mmground.pictures.videos import VIDEO_SUFFIXES, frame_rate, frames, write_video
from mmground.runtime.queries import Photo, Query, class_query, is_image_file

MAX_BOXES = 100  # of an image


@dataclass
class LabelJob:
    """What to label and where the labels go. Making one checks the paths, and lists the files.

    Attributes:
        source: A folder, with its subfolders; or one photograph or video.
        out: A file, or for YOLO and Pascal VOC a folder. A video's frames go to OUT_frames.
        every: Label one of so many frames of a video.
        pictures: A folder for each image with its boxes drawn, and for each video likewise.
    """

    source: Path
    out: Path
    format: str = "coco"
    every: int = 1
    pictures: Path | None = None
    files: list[Path] = field(init=False)

    def __post_init__(self) -> None:
        if self.format not in WRITERS:
            raise GroundingError(f"the format is one of {', '.join(WRITERS)}, not {self.format!r}")
        if not self.source.exists():
            raise GroundingError(f"{self.source}: there is no such file or folder")
        self.out = Path(os.path.abspath(self.out)) if self.out.name in ("", "..") else self.out
        if self.out.exists() and self.out.is_dir() != (self.format in FOLDER_FORMATS):
            raise GroundingError(
                f"{self.out}: {self.format} is written as a {'file' if self.out.is_dir() else 'folder'}"
            )
        self.root = self.source if self.source.is_dir() else self.source.parent
        self.frame_folder = self.out.with_name(f"{self.out.stem}_frames")
        outputs = [path.resolve() for path in (self.out, self.frame_folder, self.pictures) if path]
        if any(self.source.resolve().is_relative_to(path) for path in outputs):
            raise GroundingError(f"{self.source}: the output would be written over it; choose another place for that")
        found = files_in(self.source, "") if self.source.is_dir() else [self.source]
        found = [path for path in found if not any(map(path.resolve().is_relative_to, outputs))]
        self.files = [path for path in found if is_image_file(path) or _is_video(path)]
        if not self.files:
            raise GroundingError(f"{self.source}: there is no photograph or video")
        others = [path for path in set(found) - set(self.files) if not path.name.startswith(self.out.stem)]
        if others:
            warn(f"{self.source}: {len(others):,} other files are left out, such as {min(others)}")

    def protect_corrections(self) -> None:
        """Refuse to replace an output that `label` did not leave as it is: someone may have corrected it."""
        if self._written() and self._stamp() not in self._stamps() and not Path(f"{self.out}.partial").exists():
            raise GroundingError(
                f"{self.out}: this may hold corrected labels; choose another --out, or pass --overwrite"
            )

    def remember(self) -> None:
        self._stamp_file().write_text(self._stamp())

    def _written(self) -> list[Path]:
        return files_in(self.out, ".txt", ".xml", ".yaml") if self.out.is_dir() else [self.out] * self.out.exists()

    def _stamp_file(self) -> Path:
        return self.out.with_name(f".{self.out.name}.labelled")

    def _stamps(self) -> str:
        return self._stamp_file().read_text() if self._stamp_file().exists() else ""

    def _stamp(self) -> str:
        return hashlib.sha256(
            b"".join(hashlib.sha256(path.read_bytes()).digest() for path in self._written())
        ).hexdigest()

    def images(self, faults: list[str]) -> Iterator[tuple[Path, Path | None]]:
        """Each image, and the video that it is a frame of. Frames are written as they are reached."""
        for path in self.files:
            if not _is_video(path):
                yield path, None
                continue
            stem = "__".join(path.relative_to(self.root).parts).replace(".", "_")
            try:
                for number, frame in frames(path, self.every):
                    yield save_picture(frame, self.frame_folder / f"{stem}_{number:06}.jpg"), path
            except GroundingError as error:
                faults.append(str(error))


@dataclass
class LabelReport:
    images: int = 0
    boxes: int = 0
    resumed: int = 0
    crowded: int = 0  # images that had more than `MAX_BOXES`
    faults: list[str] = field(default_factory=list)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def label(
    inferencer: Any,
    job: LabelJob,
    classes: Mapping[str, str],
    threshold: float | None = None,
    batch_size: int = 4,
    restart: bool = False,
    model_name: str = "mmground",
) -> LabelReport:
    """Label every image that can be read, then write the labels.

    Answers collect in OUT.partial. A run with the same model, classes and threshold takes from there those of the
    images whose bytes are the same, and the file is removed once the labels are written.
    """
    threshold = inferencer.score_threshold if threshold is None else threshold
    settings = hashlib.sha256(ascii((inferencer.key(), dict(classes), threshold)).encode()).hexdigest()
    report, listed = LabelReport(), []
    with partial_file(job.out, settings, restart, "label") as partial:
        line_of = {key: number for number, key in enumerate(partial.resume())}
        earlier = len(partial)
        total = None if any(map(_is_video, job.files)) else len(job.files)

        def unanswered() -> Iterator[Query]:
            for path, video in tqdm(
                job.images(report.faults), total=total, unit=" images", disable=not inferencer.show_progress
            ):
                photo = Photo(path)
                try:
                    listed.append((photo.key, path, video))
                except GroundingError as error:
                    report.faults.append(str(error))
                    continue
                if photo.key not in line_of:
                    yield class_query(photo, classes)

        def skip(query: Query, error: GroundingError) -> None:
            if query.photo.name not in str(error):  # a fault of the classes, which every image would meet
                raise error
            report.faults.append(str(error))

        for query, sample in inferencer.stream(unanswered(), batch_size, skip):
            result = inferencer.postprocess(sample, threshold)
            found = [
                (item["label"], [round(side, 2) for side in item["box"]], round(item["score"], 5))
                for item in result["predictions"]
            ]
            line_of[query.photo.key] = len(partial)
            partial.append(
                query.photo.key, {"size": [result["width"], result["height"]], "found": found[: MAX_BOXES + 1]}
            )

        listed = [item for item in listed if item[0] in line_of]
        image_folder = job.frame_folder if all(video for _, _, video in listed) else job.root

        def image(key: str, path: Path, _: Path | None) -> LabelledImage:
            line, name = json.loads(partial.line(line_of[key])), os.path.relpath(path, image_folder)
            shapes = [Shape(name, box, score=score) for name, box, score in line["found"][:MAX_BOXES]]
            return LabelledImage(str(path), Path(name).as_posix(), str(path), tuple(line["size"]), shapes)

        for key, *_ in listed:
            count = len(json.loads(partial.line(line_of[key]))["found"])
            report.images, report.boxes = report.images + 1, report.boxes + min(count, MAX_BOXES)
            report.resumed, report.crowded = (
                report.resumed + (line_of[key] < earlier),
                report.crowded + (count > MAX_BOXES),
            )
        if listed:
            WRITERS[job.format](
                Labels(lambda: itertools.starmap(image, listed), list(classes), image_folder, model_name), job.out
            )
            job.remember()
        for video, group in itertools.groupby(listed if job.pictures else (), lambda item: item[2]):
            _draw(job, video, itertools.starmap(image, group), list(classes))
    return report


def _draw(job: LabelJob, video: Path | None, images: Iterator[LabelledImage], names: Sequence[str]) -> None:
    def picture(image: LabelledImage) -> np.ndarray:
        shown = names if len(names) <= 20 else sorted({shape.name for shape in image.shapes})
        text, phrases = class_caption(shown)
        findings = [Finding(phrases[shown.index(shape.name)], shape.box, shape.score) for shape in image.shapes]
        return draw_panels(read_rgb(image.path), text, [Panel([*findings, *map(Finding, phrases)])])  # steady colours

    def target(path: Path, suffix: str) -> Path:
        return Path(job.pictures or "", f"{path.relative_to(job.root)}{suffix * (path.suffix != suffix)}")

    if video is not None:
        write_video(target(video, ".mp4"), map(picture, images), max(frame_rate(video) / job.every, 1))
    for image in images:
        save_picture(picture(image), target(Path(image.path), ".jpg"))
