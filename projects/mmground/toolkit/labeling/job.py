"""The files that `mmground label` reads, and the places where it writes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from mmground.errors import GroundingError, warn
from mmground.formats.labelling.common import files_in
from mmground.pictures.videos import Frame, frame_rate, frames, is_video
from mmground.toolkit.inference.frames import chosen_frames, frame_order
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.inference.requests import is_image_file
from mmground.toolkit.labeling.writers import FOLDER_LAYOUTS, WITH_MASKS, WITH_TRACKS, WRITERS, interface_name
from mmground.toolkit.outputs import Output, own_files
from mmground.utils.files import distinct_names
from mmground.utils.images import IMAGE_SUFFIXES
from mmground.visualization.file_names import save_picture


@dataclass(frozen=True)
class Still:
    """A photograph, or a frame of a video."""

    source: Path  # the photograph or the video
    path: Path  # where it is once the labels are written
    readable: Path  # where it is until then
    clip: Path | None = None  # of a frame: its video, or its folder
    frame: int | None = None
    time: float | None = None


class LabelJob:
    """Making one lists the files, and refuses unless the labels, the frames and the pictures may all be written.

    Args:
        source: A folder, with its subfolders; or one photograph or video.
        out: A file, or for YOLO and Pascal VOC a folder. A video's frames go to OUT_frames.
        steps: With `track`, the images of each folder are frames too. The format `mot` implies it.
        pictures: A folder for each image with its boxes drawn, and for each video likewise.
    """

    def __init__(
        self,
        source: Path,
        out: Path,
        format: str = "coco",
        steps: PostProcessing | None = None,
        pictures: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        if format not in WRITERS:
            raise GroundingError(f"the format is one of {', '.join(WRITERS)}, not {format!r}")
        self.steps = steps = replace(steps or PostProcessing(), **{"track": True} if format == "mot" else {})  # type: ignore[arg-type]
        for is_wanted, kind, formats in ((steps.masks, "masks", WITH_MASKS), (steps.track, "tracks", WITH_TRACKS)):
            if is_wanted and format not in formats:
                raise GroundingError(f"the format {format} holds no {kind}; these do: {', '.join(formats)}")
        if not source.exists():
            raise GroundingError(f"{source}: there is no such file or folder")
        self.out = out = Path(os.path.abspath(out)) if out.name in ("", "..") else out
        if out.exists() and out.is_dir() != (format in FOLDER_LAYOUTS):
            raise GroundingError(f"{out}: {format} is written as a {'file' if out.is_dir() else 'folder'}")
        self.format, self.overwrite = format, overwrite
        self.root = source if source.is_dir() else source.parent
        self.frame_folder = out.with_name(f"{out.stem}_frames")
        if any(source.resolve().is_relative_to(path.resolve()) for path in (out, self.frame_folder, pictures) if path):
            raise GroundingError(f"{source}: the output would be written over it; choose another place for that")
        self.faults: list[str] = []
        inputs = self._list(source)
        self.files = [path for path in inputs if self._has_storable_name(path)]
        # Beside videos, `every` is meant for those, and the photographs are all labelled.
        self._are_frames = steps.track or (steps.every > 1 and not any(map(is_video, self.files)))
        if self._are_frames:
            self.files.sort(key=lambda path: (is_video(path), frame_order(path)))
        sources = list(dict.fromkeys(self.clip_of(path) or path for path in self.files))
        self.is_one_clip = len(sources) == 1 and bool(self.clip_of(self.files[0]))
        if steps.track and format in ("mot", "cvat") and len(sources) > 1:
            raise GroundingError(
                f"{source}: tracks in the format {format} are for one video or one folder of frames, "
                f"and here are {len(sources):,}, such as {sources[0]} and {sources[1]}"
            )
        videos = list(filter(is_video, self.files))
        flat = ("__".join(video.relative_to(self.root).parts).replace(".", "_") for video in videos)
        self._frame_stems = dict(zip(videos, distinct_names((stem, "") for stem in flat), strict=True))
        self._labelled_frames: set[Path] = set()
        self.picture_names = dict(zip(sources, distinct_names(map(self._picture_name, sources)), strict=True))

        self.labels = self._label_output(inputs)
        self.frames = self._frame_output(inputs) if videos or self.frame_folder.is_dir() else None
        self.pictures = None if pictures is None else self._picture_output(pictures, inputs)

    def clip_of(self, path: Path) -> Path | None:
        return path if is_video(path) else path.parent if self.steps.track else None

    def rate(self, clip: Path) -> float:
        """Of the frames that are labelled, per second."""
        return (frame_rate(clip, self.steps.frame_rate) if is_video(clip) else self.steps.frame_rate) / self.steps.every

    def stills(self, frame_stage: Path) -> Iterator[Still]:
        """Each photograph and each chosen frame. A video's frames are written to `frame_stage` as they are reached."""
        for (video, folder), paths in groupby(self.files, lambda path: (is_video(path) and path, path.parent)):
            if video:
                yield from self._of_video(video, frame_stage)
            elif self._are_frames:
                yield from self._of_folder(folder, paths)
            else:
                yield from (Still(path, path, path) for path in paths)

    def _of_folder(self, folder: Path, paths: Iterable[Path]) -> Iterator[Still]:
        """CVAT counts the images of its task from 0. MOTChallenge's writer adds 1, as names from 0 need."""
        first = 0
        for (position, path), number, time in chosen_frames(enumerate(paths), self.steps, lambda pair: pair[1]):
            first = first if position else number
            frame = {"cvat": position, "mot": number - min(first, 1)}.get(self.format, number)
            yield Still(path, path, path, folder if self.steps.track else None, frame, time)

    def _of_video(self, video: Path, frame_stage: Path) -> Iterator[Still]:
        def readable() -> Iterator[Frame]:
            try:
                yield from frames(video, self.steps.every, self.steps.frame_rate)
            except GroundingError as error:
                self.faults.append(str(error))

        assert self.frames is not None
        for number, time, rgb in readable():
            name = f"{self._frame_stems[video]}_{number:06}.jpg"
            self.frames.check([name], {name: save_picture(rgb, frame_stage / name)})
            self._labelled_frames.add(self.frame_folder / name)
            yield Still(video, self.frame_folder / name, frame_stage / name, video, number, time)

    @property
    def storage(self) -> Path:
        """The folder that holds every labelled photograph and frame."""
        places = {(self.frame_folder if is_video(path) else self.root).resolve() for path in self.files}
        return Path(os.path.commonpath(places))

    def unlabelled_copies(self) -> list[Path]:
        """Images among the labelled ones: the user's photographs in a YOLO or VOC folder, or else earlier frames."""
        if self.format not in FOLDER_LAYOUTS:
            return sorted(set(self.frame_folder.glob("*.jpg")) - self._labelled_frames) if self._frame_stems else []
        photographs = files_in(self.out / FOLDER_LAYOUTS[self.format].images, *IMAGE_SUFFIXES)
        return sorted(set(photographs) - self.labels.recorded())

    def _list(self, source: Path) -> list[Path]:
        """The photographs and videos, without the pictures, frames and copies that a command wrote to a subfolder."""
        found = files_in(source, "") if source.is_dir() else [source]
        subfolders = {source / parent for path in found for parent in path.relative_to(self.root).parents[:-1]}
        written = {path for folder in subfolders for path in own_files(folder)}
        found = [path for path in found if path not in written]
        files = [path for path in found if is_image_file(path) or is_video(path)]
        if not files:
            raise GroundingError(f"{source}: there is no photograph or video")
        if others := [path for path in set(found) - set(files) if not path.name.startswith(self.out.stem)]:
            warn(f"{source}: {len(others):,} other files are left out, such as {min(others)}")
        return files

    def _has_storable_name(self, path: Path) -> bool:
        """XML has no way to write a control character, nor any format the bytes of a name that is not UTF-8."""
        name = str(path.relative_to(self.root))
        if is_bad := any(char < " " or "\ud800" <= char <= "\udfff" for char in name):
            self.faults.append(f"{path}: the name is not UTF-8, or holds a control character; rename the file")
        return not is_bad

    def _picture_name(self, path: Path) -> tuple[str, str]:
        suffix = ".mp4" if is_video(path) or path.is_dir() else ".jpg"
        name = (path.resolve().name or "frames") if path == self.root else path.relative_to(self.root).as_posix()
        return name.removesuffix(suffix), suffix

    def _subfolders(self) -> tuple[str, ...]:
        layout = FOLDER_LAYOUTS.get(self.format)
        return (layout.images, layout.annotations) if layout else ()

    def _label_output(self, inputs: list[Path]) -> Output:
        if self.format not in FOLDER_LAYOUTS:
            output = Output.file(self.out, "label", self.overwrite, inputs, beside=[interface_name(self.out)])
            output.check([interface_name(self.out)] if self.format == "label-studio" else [])
            return output
        copies = [f"{layout.images}/*" for layout in FOLDER_LAYOUTS.values()]
        output = Output.folder(self.out, "label", self.overwrite, inputs, FOLDER_LAYOUTS[self.format].patterns, copies)
        output.check_whole()
        for layout in FOLDER_LAYOUTS.values():  # a data set of the user's would be read as one with the new labels
            labels = (path for pattern in layout.patterns for path in self.out.glob(pattern))
            _check(output, [*files_in(self.out / layout.images, *IMAGE_SUFFIXES), *labels])
        output.check(f"{folder}/*" for folder in self._subfolders())  # which may be links that lead elsewhere
        return output

    def _frame_output(self, inputs: list[Path]) -> Output:
        """Earlier frames stay unless they are given up. Labels such as a.json and a.xml share those that are equal."""
        make = Output.folder if self.overwrite else Output.collection
        output = make(self.frame_folder, f"label-{self.out.name}", self.overwrite, inputs, handed_out=["*"])
        stems, ours = set(self._frame_stems.values()), own_files(self.frame_folder)
        taken = (path for path in self.frame_folder.glob("*.jpg") if path.stem.rpartition("_")[0] in stems)
        _check(output, set(taken) - ours)
        return output

    def _picture_output(self, folder: Path, inputs: list[Path]) -> Output:
        for place in (self.frame_folder, *([self.out / name for name in self._subfolders()] or [self.out])):
            if folder.resolve().is_relative_to(place.resolve()):
                raise GroundingError(f"{folder}: the labels need this place; choose another for the pictures")
        output = Output.folder(folder, "label-pictures", self.overwrite, inputs)
        output.check(self.picture_names.values())
        return output


def _check(output: Output, paths: Iterable[Path]) -> None:
    output.check(sorted(path.relative_to(output.root).as_posix() for path in paths))
