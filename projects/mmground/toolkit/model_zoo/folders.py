"""The files of a model folder and of an export, and their two JSON files of settings."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from mmground.errors import GroundingError
from mmground.utils.catalog import (
    BUNDLED,
    CONFIG,
    MANIFEST,
    WEIGHTS,
    config_path,
    is_model_folder,
    model_path,
    weights_path,
)
from mmground.utils.files import PathLike

FORMAT_VERSION = 1
CARD, PLOT = "README.md", "curve.png"
ENCODERS = "encoders"  # the subfolder for encoders that are not on the hub
RUN, LOG = "run", "log.txt"  # the subfolder for the record of a run of `finetune`, and its log
_RUN_FILES = [f"{RUN}/{name}.jsonl" for name in ("train", "val", "before", "after")]
# What would be read as a part of a model folder, whoever wrote it.
PARTS = (MANIFEST, CONFIG, WEIGHTS, CARD, PLOT, *_RUN_FILES)
ONNX_WEIGHTS = "weights.bin"  # in an export whose large tensors lie apart
READER = "reader.json"  # in an export: the tokenizer of a text encoder that has its own
IF_TRUSTED = "If you trust its author, pass --trust (`trust=True` in Python)"

_Score = Annotated[float, Field(ge=0, le=1)]
_Tile = Annotated[int, Field(ge=0)] | Literal["auto"]
_Colour = Annotated[list[float], Field(min_length=1, max_length=3)]


class _Stored(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Encoder(_Stored):
    """A frozen encoder whose weights the weights file leaves out."""

    name: str
    revision: str | None = None
    checksum: str


class FittedClasses(_Stored):
    classes: list[str]
    images: str


class History(_Stored):
    """The images that a model was trained on, with the classes fitted on each, and those that were held out.

    Images are marks with spaces between them. A mark is the start of the hash of the image's file.
    """

    train: list[FittedClasses] = []
    val: str = ""

    @staticmethod
    def mark(digest: str) -> str:
        return digest[:12]

    def images_of(self, name: str) -> set[str]:
        return {mark for fitted in self.train if name in fitted.classes for mark in fitted.images.split()}

    def sides(self) -> dict[str, str]:
        trained = (mark for fitted in self.train for mark in fitted.images.split())
        return dict.fromkeys(self.val.split(), "val") | dict.fromkeys(trained, "train")

    def after(self, train: Iterable[tuple[str, Iterable[str]]] = (), val: Iterable[str] = ()) -> "History":
        """With more images, by their digests: those of `train` each with the classes that were fitted on it."""
        classes_of: dict[str, set[str]] = {}
        earlier = ((mark, fitted.classes) for fitted in self.train for mark in fitted.images.split())
        for digest, classes in (*earlier, *train):
            classes_of.setdefault(self.mark(digest), set()).update(classes)
        images: dict[tuple[str, ...], list[str]] = {}
        for mark, names in sorted(classes_of.items()):
            images.setdefault(tuple(sorted(names)), []).append(mark)
        groups = [FittedClasses(classes=list(names), images=" ".join(marks)) for names, marks in images.items()]
        held_out = {*self.val.split(), *map(self.mark, val)} - set(classes_of)
        return History(train=groups, val=" ".join(sorted(held_out)))


class Manifest(_Stored):
    """A model folder's model.json. `classes` maps each name to its prompt.

    `threshold` is for every word but the classes that have one of their own. `tile` is the side of the tiles in
    which classes are detected, or 0. `nms_thresholds` has the overlap from which a tuned class's boxes are one object.
    """

    format_version: int = FORMAT_VERSION
    mmground: str = ""
    classes: dict[str, str] | None
    threshold: _Score
    class_thresholds: dict[str, _Score] = {}
    nms_thresholds: dict[str, _Score] = {}
    tile: _Tile = 0
    encoders: dict[str, Encoder] = {}
    scores: dict[str, Any] = {}
    history: History | None = None


class _Resize(_Stored, extra="allow"):
    mode: Literal["stretch", "fit", "letterbox", "grid"]
    size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
    interpolation: Literal["nearest", "bilinear", "bicubic", "area", "lanczos", "box", "hamming"]
    backend: Literal["cv2", "pillow"]


class _ExportSettings(_Stored, extra="allow"):
    resize: _Resize | None
    channel_order: Literal["rgb", "bgr"]
    mean: _Colour
    std: _Colour
    max_tokens: PositiveInt
    score_threshold: _Score
    classes: dict[str, str] | None = None
    class_thresholds: dict[str, _Score] = {}
    nms_thresholds: dict[str, _Score] = {}
    tile: _Tile = 0
    chooses_one: bool = False
    fixed_texts: list[str] | None = None


_Kind = TypeVar("_Kind", bound=_Stored)


def is_export(model: object) -> bool:
    """Whether this is the folder of `mmground export`."""
    return (
        isinstance(model, (str, os.PathLike))
        and Path(model, "model.onnx").expanduser().is_file()
        and not is_model_folder(model)
    )


def read_manifest(folder: PathLike) -> Manifest:
    return _read(Path(folder, MANIFEST).expanduser(), Manifest, "the manifest of a model folder")


def read_export_settings(folder: PathLike) -> dict[str, Any]:
    """The content of an export's preprocessing.json."""
    path = Path(folder, "preprocessing.json").expanduser()
    return _read(path, _ExportSettings, "the settings of an export").model_dump()


def _read(path: Path, kind: type[_Kind], meaning: str) -> _Kind:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == FORMAT_VERSION:
            return kind.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise GroundingError(f"{path}: not {meaning}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise GroundingError(f"{path}: not {meaning}: {type(error).__name__}: {error}") from None
    raise GroundingError(f"{path}: this is format {version!r}, and this mmground reads {FORMAT_VERSION}; upgrade it")


def refuse_links_out(folder: Path, *names: str) -> None:
    """Refuse if one of these paths from the folder leads out of it."""
    for name in names:
        if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
            raise GroundingError(f"{folder / name}: this leads to a file outside the folder. {IF_TRUSTED}")


def resolve_model(model: PathLike, weights: PathLike | None = None) -> tuple[Path, Path | None]:
    """The config and the weights of a bundled model, a model folder, a config file or a shipped config's name.

    The first two bring weights of their own; `weights` replaces them.
    """
    config = model_path(model)
    if is_model_folder(config):
        read_manifest(config)
        return config / CONFIG, weights_path(config / WEIGHTS if weights is None else weights)
    if is_export(config):
        raise GroundingError(
            f"{model}: an export runs in `infer`, `label` and `serve`; give the model that it came from"
        )
    if config.is_dir():
        raise GroundingError(f"{model}: a model folder has a {MANIFEST}; `mmground pack` makes one from a checkpoint")
    if config.suffix in (".pth", ".pt", ".safetensors"):
        raise GroundingError(f"{model}: these are weights; the model is a config file or one of {', '.join(BUNDLED)}")
    if not config.is_file():
        config = config_path(str(model))
    return config, None if weights is None else weights_path(weights)
