"""The checkpoints of ReSC's authors, in this project's layout."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from mmdet.models.backbones import Darknet
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope
from torch import Tensor

from mmground.errors import GroundingError
from mmground.utils.catalog import config_path

_BATCH_NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_YOLO_OUTPUTS = (81, 93, 105)  # plain convolutions, each after one more block that only it reads
_UNUSED_BERT = ("pooler.dense.weight", "pooler.dense.bias", "embeddings.position_ids", "embeddings.token_type_ids")
_OLD_LAYER_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

# Our names, and theirs.
_RENAMES = (
    (r"language_model\.model\.", "textmodel."),
    (r"neck\.mapping\.0\.projection\.", "mapping_visu."),
    (r"bbox_head\.word_mapping\.", "mapping_lang."),
    (r"bbox_head\.rounds\.sub_query\.scorers\.(\d+)\.hidden\.", r"film.modulesdict.film\1.attn_map."),
    (r"bbox_head\.rounds\.sub_query\.scorers\.(\d+)\.score\.", r"film.modulesdict.film\1.attn_score."),
    (r"bbox_head\.rounds\.fusions\.(\d+)\.scale_and_shift\.", r"film.modulesdict.film\1.gamme_decode."),
    (r"bbox_head\.rounds\.fusions\.(\d+)\.conv\.", r"film.modulesdict.film\1.conv1."),
    (r"bbox_head\.conv_lstm\.", "global_out.cell_list.0."),
    (r"bbox_head\.output\.", "fcn_out."),
)


@dataclass
class Conversion:
    """A converted checkpoint."""

    size: str  # "base" or "large"
    config: Config
    state: dict[str, Tensor]
    unused: list[str]  # the authors' keys that no output depends on


def darknet_layers() -> dict[str, int]:
    """Darknet's index of each convolution block of mmdet's YOLOv3 backbone and neck."""
    layers, index = {"backbone.conv1": 0}, 1
    for stage, blocks in enumerate(Darknet.arch_settings[53][0], 1):
        layers[f"backbone.conv_res_block{stage}.conv"] = index
        for block in range(blocks):  # two convolutions and a shortcut each
            for conv in (1, 2):
                layers[f"backbone.conv_res_block{stage}.res{block}.conv{conv}"] = index + 3 * block + conv
        index += 1 + 3 * blocks
    for level, first in enumerate((75, 87, 99), 1):
        layers |= {f"neck.detect{level}.conv{conv + 1}": first + conv for conv in range(5)}
    return {**layers, "neck.conv1": 84, "neck.conv2": 96}


def authors_key(key: str, layers: Mapping[str, int]) -> str:
    """The authors' name for one of our keys."""
    block, part, field = key.rsplit(".", 2)
    if block in layers:
        index = layers[block]
        return f"visumodel.module_list.{index}.{'conv' if part == 'conv' else 'batch_norm'}_{index}.{field}"
    if refine := re.fullmatch(r"bbox_head\.rounds\.refines\.(\d+)\.0", block):
        return f"film.modulesdict.conv{int(refine[1]) + 1}.{part}.{field}"  # numbered by the round that follows
    return next(re.sub(ours, theirs, key) for ours, theirs in _RENAMES if re.match(ours, key))


def _known_keys(layers: Mapping[str, int]) -> Iterator[str]:
    """All of YOLOv3 and the spare parts of BERT, whether the model reads them or not."""
    for index in (*layers.values(), *(output - 1 for output in _YOLO_OUTPUTS)):
        yield f"visumodel.module_list.{index}.conv_{index}.weight"
        yield from (f"visumodel.module_list.{index}.batch_norm_{index}.{field}" for field in _BATCH_NORM)
    for index in _YOLO_OUTPUTS:
        yield from (f"visumodel.module_list.{index}.conv_{index}.{field}" for field in ("weight", "bias"))
    yield from (f"textmodel.{key}" for key in _UNUSED_BERT)


def _current_names(state: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    renamed = {}
    for key, value in state.items():
        name = str(key).removeprefix("module.")
        for old, new in _OLD_LAYER_NORM.items():
            name = name.replace(old, new)
        if name in renamed:
            raise GroundingError(f"{source}: the key {key} repeats {name} under another name")
        renamed[name] = value
    return renamed


def _config(theirs: Mapping[str, Tensor], dataset: str) -> tuple[str, Config]:
    """Size and rounds go by most of their keys, so that one wrong key is reported as itself."""

    def count(prefix: str) -> int:
        return sum(key.startswith(prefix) for key in theirs)

    has_wide_tap = theirs.get("mapping_visu.conv.weight", torch.empty(0)).shape[1:2] == (512,)
    size = "large" if count("global_out.") + has_wide_tap >= 2 else "base"
    rounds = 1
    while count(f"film.modulesdict.film{rounds}.") + count(f"film.modulesdict.conv{rounds}.") > 4:
        rounds += 1
    config = Config.fromfile(config_path(f"resc/resc_{size}_{dataset}.py"))
    config.model.bbox_head.rounds.num_rounds = rounds
    config.model.init_cfg = None
    config.model.language_model.pretrained = False  # the checkpoint holds BERT
    return size, config


def convert_state(state: Mapping[str, Tensor], dataset: str, source: object = "the checkpoint") -> Conversion:
    """Rename the authors' state dict. A missing, unknown or misshapen key is refused by its name."""
    theirs = _current_names(state, source)
    if not any(key.startswith(("visumodel.", "film.")) for key in theirs):
        raise GroundingError(f"{source}: not a checkpoint of ReSC's authors; its first key is {next(iter(state))}")
    size, config = _config(theirs, dataset)
    with DefaultScope.overwrite_default_scope("mmdet"), torch.device("meta"):
        wanted = MODELS.build(config.model).state_dict()
    layers = darknet_layers()
    converted, missing, misshapen = {}, [], []
    for key, template in wanted.items():
        name = authors_key(key, layers)
        value = theirs.pop(name, None)
        # Their attention layers are convolutions over the words, with a last axis of 1.
        shape = (*template.shape, 1) if re.search(r"attn_\w+\.weight", name) else tuple(template.shape)
        if value is None and name.endswith("num_batches_tracked"):  # older than torch 0.4.1
            converted[key] = torch.tensor(0)
        elif value is None:
            missing.append(name)
        elif value.shape != shape:
            misshapen.append(f"{name} is {tuple(value.shape)}, not {shape}")
        else:
            converted[key] = value.reshape(template.shape).to(template.dtype)
    known = set(_known_keys(layers))
    faults = {"missing": missing, "unknown": [key for key in theirs if key not in known], "misshapen": misshapen}
    found = [f"{len(keys)} {kind}: {_some(keys)}" for kind, keys in faults.items() if keys]
    if found:
        raise GroundingError(f"{source}: the keys do not fit ReSC-{size.capitalize()}. {'; '.join(found)}")
    return Conversion(size, config, converted, list(theirs))


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (", ..." if len(keys) > 5 else "")
