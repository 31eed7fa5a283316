"""The folder in which the pictures, drawn videos and crops of `infer` and of Python's calls collect."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.files import PathLike
from mmground.outputs import Output
from mmground.pictures import Finding, picture_name, save_picture
from mmground.pictures.crops import crop
from mmground.pictures.videos import video_writer, writing_to
from mmground.runtime.queries import Clip, Query
from mmground.spans import phrase_text

CROPS = "crops"


class Gallery(ExitStack):
    """A context. The video of a clip is complete once the next clip starts, or the context ends."""

    def __init__(self, folder: PathLike, overwrite: bool = False) -> None:
        super().__init__()
        self.output = Output.collection(folder, "infer", overwrite)
        self.model: Any = None  # tells its pictures from another model's
        self._clip: Clip | None = None
        self._videos: dict[str, tuple[Callable[[np.ndarray], None], Any]] = {}

    def checking(self, queries: Iterable[Query], kinds: Iterable[str]) -> Iterator[Query]:
        """The queries, each once it is known that its pictures may be written."""
        checked: set[str] = set()
        for query in queries:
            try:
                names = {self._name(query, kind) for kind in kinds}
            except GroundingError:  # a bad image, which is reported with the answers
                names = set()
            self.output.check(sorted(names - checked))
            checked |= names if query.clip else set()
            yield query

    def add(self, query: Query, picture: np.ndarray, kind: str = "answer") -> Path:
        """The file that holds the picture."""
        name = self._name(query, kind)
        if query.clip is not self._clip:
            self.close()
            self._clip, self._videos = query.clip, {}
        if query.clip is None:
            return self._save(name, picture)
        if name not in self._videos:
            path = self.enter_context(self.output.adding(name))
            self._videos[name] = self.enter_context(video_writer(path, query.clip.rate)), None
        add, last = self._videos[name]
        if last != query.metainfo["frame"]:  # a text may be given twice
            add(picture)
            self._videos[name] = add, query.metainfo["frame"]
        return self.output.path / name

    def add_crops(self, query: Query, findings: Iterable[Finding]) -> list[Path]:
        """A PNG file for each thing, which is transparent outside its mask."""
        paths, frame = [], f"_{query.metainfo['frame']:06}" if query.clip else ""
        for found in findings:
            words = phrase_text(query.text, found.spans) + (f" {found.track_id}" if found.track_id else "")
            identity = self._source(query)[1], frame, found.box, found.mask
            name = picture_name(self._source(query)[0][:50] + frame, words, *identity, suffix=".png")
            paths.append(self._save(f"{CROPS}/{name}", crop(query.photo.rgb, found)))
        return paths

    def _save(self, name: str, picture: np.ndarray) -> Path:
        with writing_to(self.output.path), self.output.adding(name) as path:
            save_picture(picture, path)
        return self.output.path / name

    @staticmethod
    def _source(query: Query) -> tuple[str, str]:
        source: Any = query.clip or query.photo
        if not query.clip and (file := query.metainfo.get("img_path")):  # a page
            return f"{Path(file).stem[:50]}_{query.metainfo['frame']:06}", source.key
        return Path(source.path).stem if source.path else "frames" if query.clip else "image", source.key

    def _name(self, query: Query, kind: str) -> str:
        """A name that no other image, question or model gets."""
        (label, key), suffix = self._source(query), ".mp4" if query.clip else ".jpg"
        question = [[list(span) for span in spans] for spans in query.phrases], query.metainfo.get("class_prompts")
        suffix = suffix if kind == "answer" else f".{kind}{suffix}"
        return picture_name(label, query.text, key, question, self.model, kind, suffix=suffix)
