"""The checkpoints of MDETR's authors, in this project's layout."""

import re
from collections.abc import Mapping

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models.layers import split_projections
from mmground.models.weights import read_checkpoint
from mmground.utils.catalog import config_path
from mmground.utils.files import PathLike

_CONFIGS = {"flickr30k": "flickr30k", "refcoco": "refcoco", "refcoco+": "refcoco+", "refcocog-umd": "refcocog"}
_CONFIGS["refcocog-google"] = "refcocog"  # what the command makes of "refcocog"; MDETR has one split of it

# Their names, and ours.
_RENAMES = (
    (r"^(module\.)?(transformer\.)?", ""),
    (r"^backbone\.0\.body\.", "backbone."),
    (r"^input_proj\.", "neck.convs.0.conv."),
    (r"^text_encoder\.", "language_model.model."),
    (r"^resizer\.fc\.", "encoder.text_input.linear."),
    (r"^resizer\.layer_norm\.", "encoder.text_input.norm."),
    (r"^(encoder\.layers\.\d+)\.self_attn\.", r"\1.attention."),
    (r"^(encoder\.layers\.\d+)\.linear(\d)\.", r"\1.ffn.fc\2."),
    (r"^(encoder\.layers\.\d+)\.norm1\.", r"\1.add.norm."),
    (r"^(encoder\.layers\.\d+)\.norm2\.", r"\1.ffn.add.norm."),
    (r"^(decoder\.layers\.\d+)\.self_attn\.", r"\1.self_attn.attn."),
    (r"^(decoder\.layers\.\d+)\.cross_attn_image\.", r"\1.cross_attn.attn."),
    (r"^(decoder\.layers\.\d+)\.linear1\.", r"\1.ffn.layers.0.0."),
    (r"^(decoder\.layers\.\d+)\.linear2\.", r"\1.ffn.layers.1."),
    *((rf"^(decoder\.layers\.\d+)\.norm{theirs}\.", rf"\1.norms.{ours}.") for ours, theirs in enumerate((1, 3, 4))),
    (r"^decoder\.norm\.", "decoder.post_norm."),
    (r"^query_embed\.weight", "query_position"),
    (r"^class_embed\.", "classes."),
    *((rf"^bbox_embed\.layers\.{theirs}\.", f"box.{ours}.") for theirs, ours in ((0, 0), (1, 2), (2, 4))),
)
_UNUSED = re.compile(r"contrastive_|language_model\.model\.(pooler\.|embeddings\.(position|token_type)_ids)")


def convert_state(theirs: Mapping[str, Tensor], config: Config, source: object) -> dict[str, Tensor]:
    """Rename the authors' state dict. A missing, unknown or misshapen key is refused by its name."""
    if not any(key.endswith("resizer.fc.weight") for key in theirs):
        raise GroundingError(f"{source}: not a checkpoint of MDETR's authors; its first key is {next(iter(theirs))}")
    for pattern, replacement in _RENAMES:
        theirs = {re.sub(pattern, replacement, key): value for key, value in theirs.items()}
    state = {key: value for key, value in theirs.items() if not (_UNUSED.match(key) or key.startswith("encoder."))}
    state |= split_projections({key: value for key, value in theirs.items() if key.startswith("encoder.")})
    with DefaultScope.overwrite_default_scope("mmdet"), torch.device("meta"):
        wanted = MODELS.build(config.model).state_dict()
    state |= {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")}
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unknown": [key for key in state if key not in wanted],
        "misshapen": [key for key in state if key in wanted and state[key].shape != wanted[key].shape],
    }
    if found := [f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in faults.items() if keys]:
        raise GroundingError(f"{source}: only MDETR-R101 is read, and these keys do not fit it: {'; '.join(found)}")
    return state


def convert_file(checkpoint: PathLike, dataset: str) -> tuple[Config, dict[str, Tensor]]:
    """The config for a data set, and the file's weights: the moving average where it has one."""
    if dataset not in _CONFIGS:
        raise GroundingError(f"MDETR has configs for flickr30k, refcoco, refcoco+ and refcocog, not for {dataset}")
    config = Config.fromfile(config_path(f"mdetr_r101_{_CONFIGS[dataset]}"))
    state = convert_state(read_checkpoint(checkpoint, ("model_ema", "model"))["state_dict"], config, checkpoint)
    return config, state
