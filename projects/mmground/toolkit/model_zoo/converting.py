"""The folder that `mmground convert` writes: a config that needs no other, and its weights."""

from collections.abc import Mapping

import torch
from mmengine.config import Config

from mmground.toolkit.model_zoo.folders import CONFIG, MANIFEST, WEIGHTS
from mmground.toolkit.outputs import Output
from mmground.utils.files import PathLike

CHECKPOINT = "weights.pth"


def converted_folder(folder: PathLike, source: PathLike, overwrite: bool) -> Output:
    """A model folder's files are in the way too, since they would be read with the new config."""
    return Output.folder(folder, "convert", overwrite, [source], [CONFIG, CHECKPOINT, MANIFEST, WEIGHTS])


def write_converted(output: Output, config: Config, state: Mapping[str, torch.Tensor]) -> None:
    config.load_from = (output.path.resolve() / CHECKPOINT).as_posix()
    with output.replacing() as folder:
        (folder / CONFIG).write_text(config.pretty_text, encoding="utf-8")
        with (folder / CHECKPOINT).open("wb") as stream:
            torch.save({"state_dict": state, "meta": {}}, stream)
