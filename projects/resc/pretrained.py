"""Starting the visual encoder from a YOLOv3 in MMDetection's layout."""

from pathlib import Path
from urllib.parse import urlparse

import torch
from filelock import FileLock
from torch import nn

from mmground.errors import GroundingError
from mmground.models.weights import load_state, read_checkpoint

_NOT_IN_YOLO = ("neck.mapping.", "language_model.", "bbox_head.")
_PAST_THE_TAP = ("neck.detect", "neck.conv", "bbox_head.convs_")


def load_pretrained(model: nn.Module, checkpoint: str) -> None:
    """Fill the whole backbone and all of the neck's YOLOv3 layers, or refuse. A ReSC checkpoint must fit exactly.

    `checkpoint` is a file, or an http(s) address that is fetched once into torch's hub folder.
    """
    path = _download(checkpoint) if checkpoint.startswith(("http://", "https://")) else Path(checkpoint).expanduser()
    state = read_checkpoint(path)["state_dict"]
    if any(key.startswith("language_model.") for key in state):
        load_state(model, state, path)
    else:
        load_state(model, state, path, missing=_NOT_IN_YOLO, unexpected=_PAST_THE_TAP)


def _download(address: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(address).path).name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):  # one rank of each machine downloads, and the others find the file
        try:
            if not path.is_file():
                torch.hub.download_url_to_file(address, str(path))
        except OSError as error:
            raise GroundingError(
                f"{address}: cannot download the start weights ({error}); set model.init_cfg.checkpoint to a local "
                "copy, or model.init_cfg to None to start from random weights"
            ) from None
    return path
