"""Starting the visual encoder from a YOLOv3 in MMDetection's layout."""

from torch import nn

from mmground.models import hub
from mmground.models.weights import load_state, read_checkpoint

_NOT_IN_YOLO = ("neck.mapping.", "language_model.", "bbox_head.")
_PAST_THE_TAP = ("neck.detect", "neck.conv", "bbox_head.convs_")


def load_pretrained(model: nn.Module, checkpoint: str) -> None:
    """Fill the whole backbone and all of the neck's YOLOv3 layers, or refuse. A ReSC checkpoint must fit exactly.

    `checkpoint` is a file, or an http(s) address that is fetched once into torch's hub folder.
    """
    path = hub.local_file(checkpoint)
    state = read_checkpoint(path)["state_dict"]
    if any(key.startswith("language_model.") for key in state):
        load_state(model, state, path)
    else:
        load_state(model, state, path, missing=_NOT_IN_YOLO, unexpected=_PAST_THE_TAP)
