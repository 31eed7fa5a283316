"""Filling the backbone, neck and encoder from a DETR that was trained on COCO."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from mmground.errors import GroundingError

_RENAMES = (
    (r"^model\.backbone\.conv_encoder\.model\.", "backbone."),
    (r"^model\.input_projection\.", "neck.convs.0.conv."),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn\.", r"\1.attention."),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn_layer_norm\.", r"\1.add.norm."),
    (r"^model\.(encoder\.layers\.\d+)\.(fc\d)\.", r"\1.ffn.\2."),
    (r"^model\.(encoder\.layers\.\d+)\.final_layer_norm\.", r"\1.ffn.add.norm."),
)
_FILLED = ("backbone.", "neck.", "encoder.layers.")
_SPARE = ("k_proj.bias", "num_batches_tracked")  # the first cancels in the softmax, and the second is no weight


def load_detr(model: nn.Module, name: str) -> None:
    """Load a transformers DETR, by its name on the hub or from a folder. Every weight of the three parts must fit."""
    path = Path(name, "model.safetensors") if Path(name).is_dir() else hf_hub_download(name, "model.safetensors")
    theirs = load_file(path)
    for pattern, replacement in _RENAMES:
        theirs = {re.sub(pattern, replacement, key): value for key, value in theirs.items()}
    source, wanted = (
        {key: value for key, value in state.items() if key.startswith(_FILLED) and not key.endswith(_SPARE)}
        for state in (theirs, model.state_dict())
    )
    for key in sorted(wanted.keys() | source.keys()):
        there, here = (tuple(side[key].shape) if key in side else "absent" for side in (source, wanted))
        if there != here:
            raise GroundingError(f"{name}: {key} does not fit: {there} there, {here} in the config's model")
    model.load_state_dict(source, strict=False)
