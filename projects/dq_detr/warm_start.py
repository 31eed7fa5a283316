"""Filling the parts that DQ-DETR shares with DETR or MDETR from their trained weights."""

import re

from torch import nn

from mmground.errors import GroundingError
from mmground.models import hub
from mmground.models.layers import split_projections
from mmground.models.weights import load_state, read_checkpoint

_FROM_DETR = (
    (r"^model\.backbone\.conv_encoder\.model\.", "backbone."),
    (r"^model\.input_projection\.", "neck.convs.0.conv."),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn\.", r"\1.attention."),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn_layer_norm\.", r"\1.add.norm."),
    (r"^model\.(encoder\.layers\.\d+)\.(fc\d)\.", r"\1.ffn.\2."),
    (r"^model\.(encoder\.layers\.\d+)\.final_layer_norm\.", r"\1.ffn.add.norm."),
)
_FILLED = ("backbone.", "neck.", "encoder.layers.")
_SPARE = ("k_proj.bias", "num_batches_tracked")  # the first cancels in the softmax, and the second is no weight
_FROM_MDETR = (
    (r"^decoder\.(layers\.\d+)\.self_attn\.attn\.", r"bbox_head.\1.self_attention."),
    (r"^decoder\.(layers\.\d+)\.cross_attn\.attn\.", r"bbox_head.\1.cross_attention."),
    (r"^decoder\.(layers\.\d+)\.ffn\.layers\.0\.0\.", r"bbox_head.\1.ffn.fc1."),
    (r"^decoder\.(layers\.\d+)\.ffn\.layers\.1\.", r"bbox_head.\1.ffn.fc2."),
    (r"^decoder\.(layers\.\d+)\.norms\.0\.", r"bbox_head.\1.add_self.norm."),
    (r"^decoder\.(layers\.\d+)\.norms\.1\.", r"bbox_head.\1.add_cross.norm."),
    (r"^decoder\.(layers\.\d+)\.norms\.2\.", r"bbox_head.\1.ffn.add.norm."),
    (r"^decoder\.post_norm\.", "bbox_head.norm."),
)


def load_mdetr(model: nn.Module, path: str) -> None:
    """Load the file of `mmground convert mdetr`. All before the decoder must fit, and the decoder's layers may.

    Its queries, box network and classes are left out: here a box is a change to an anchor, and a token has no class.
    """
    theirs = read_checkpoint(path)["state_dict"]
    for pattern, replacement in _FROM_MDETR:
        theirs = {re.sub(pattern, replacement, key): value for key, value in theirs.items()}
    load_state(
        model, split_projections(theirs), path, ["bbox_head."], ["bbox_head.", "query_position", "classes.", "box."]
    )


def load_detr(model: nn.Module, name: str) -> None:
    """Load a transformers DETR, by its name on the hub or from a folder. Every weight of the three parts must fit."""
    theirs = read_checkpoint(hub.folder(name, None, hub.WEIGHTS) / "model.safetensors")["state_dict"]
    for pattern, replacement in _FROM_DETR:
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
