"""What the config of a model folder may ask for when its author is not trusted.

mmengine imports and calls whatever a `type` names, and some parts open files, addresses and configs. So a folder gets
only registered parts of known packages, settings that are plain words, and files of its own.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mmdet.registry  # noqa: F401
import mmengine.registry
from mmengine.registry import Registry

from mmground.bundled.config_text import OWN_FOLDER
from mmground.bundled.folders import CONFIG, ENCODERS, IF_TRUSTED, refuse_links_out
from mmground.errors import GroundingError

OUR_PACKAGES = ("mmground", "dq_detr", "resc", "mdetr", "open_vocab")
# What an encoder in the folder may consist of.
ENCODER_SETTINGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
ENCODER_FILES = (
    *("model.safetensors", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model", *ENCODER_SETTINGS),
)

_THEIR_PACKAGES = ("mmdet", "mmcv", "mmengine", "torch")
# Their parts that evaluate a setting, or read pickles, configs or the hub's repositories by themselves.
_UNSAFE_MODULES = (
    "mmcv.cnn.rfsearch",
    "mmdet.datasets.transforms.text_transformers",
    "mmdet.models.dense_heads.atss_vlfusion_head",
    "mmdet.models.detectors.glip",
    "mmdet.models.detectors.kd_one_stage",
    "mmdet.models.detectors.lad",
    "mmdet.models.language_models",
    "mmdet.models.task_modules.tracking",
)
_TYPE_KEYS = ("type", "constructor", "runner_type", "resize_type", "conv_type", "padding_mode")
_PADDINGS = ("zeros", "circular", "constant", "edge", "symmetric")
_TEXT_KEYS = ("class_prompts", "class_template", "weight_keys", "save_best")
_ONLY = {
    **dict.fromkeys(("default_scope", "_scope_", "scope"), ("mmdet",)),
    **dict.fromkeys(("attn_implementation", "_attn_implementation"), ("eager", "sdpa")),  # others come from the hub
}
_FILE_KEY = re.compile(
    r"(.*_)?(files?|filename|outfile|paths?|dir|tmpdir|folder|root|ckpt|checkpoint|url|config)(_.*)?"
    r"|(data|img|seg|outfile)_prefix|load_from|transformers_weights"
)
_CODE_KEY = re.compile(
    r"_base_|auto_map|compile|custom_pipelines|proxies|quantization_config|token|use_kernels|use_pretrained_backbone"
    r"|.*(remote_code|_implementation|backend_args|client_args).*"
)
_WORDS = re.compile(r"[\w +@-]*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def registered(name: str) -> list[Any]:
    """What mmdet's and mmengine's registries hold under a name. Unlike `Registry.get`, this imports no such name."""
    roots = [value for value in vars(mmengine.registry).values() if isinstance(value, Registry)]
    registries = [*roots, *(root.children["mmdet"] for root in roots if "mmdet" in root.children)]
    name = re.sub(r"^(mmdet|mmengine)\.", "", name)
    if not any(name in registry.module_dict for registry in registries):
        for registry in registries:
            registry.import_from_location()
    return [registry.module_dict[name] for registry in registries if name in registry.module_dict]


def is_hub_name(name: object) -> bool:
    """transformers reads a folder in place of the hub's repository of the same name."""
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in OUR_PACKAGES and "__" not in module


def _is_allowed(part: Any) -> bool:
    module = part.__module__
    return _is_ours(module) or (module.partition(".")[0] in _THEIR_PACKAGES and not module.startswith(_UNSAFE_MODULES))


def vet_imports(imports: list[Any], folder: Path) -> None:
    """Refuse `custom_imports` of anything but this project's packages."""
    if foreign := [module for module in imports if not _is_ours(module)]:
        raise _refusal(folder, f"`custom_imports` would run the code of {foreign[0]!r}")


def vet_settings(settings: Mapping[str, Any], folder: Path) -> None:
    """Refuse what the module's docstring rules out. The `custom_imports` must have been done."""
    for fault in _faults({key: value for key, value in settings.items() if key != "custom_imports"}, "", folder):
        raise _refusal(folder, fault)


def _refusal(folder: Path, fault: str) -> GroundingError:
    return GroundingError(f"{folder / CONFIG}: {fault}. {IF_TRUSTED}")


def _faults(value: Any, place: str, folder: Path) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            inner = f"{place}.{key}".lstrip(".")
            if fault := _fault(str(key), item, value, inner, folder):
                yield f"`{inner}` is {str(item)[:80]!r}, {fault}"
            if key not in _TEXT_KEYS:
                yield from _faults(item, inner, folder)
    elif isinstance(value, (list, tuple)):
        for number, item in enumerate(value):
            is_pair = isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[0], str)
            yield from _faults({item[0]: item[1]} if is_pair else item, f"{place}.{number}", folder)  # as `dict` would
    elif not isinstance(value, (str, int, float, type(None))):
        yield f"`{place}` is no number, text, list or dict"


def _fault(key: str, value: Any, part: Mapping[str, Any], place: str, folder: Path) -> str | None:
    """What is wrong with one setting of a part. `_faults` looks inside a dict or a list."""
    if value is None or value is False or key in _TEXT_KEYS:
        return None
    if key in _ONLY or _CODE_KEY.fullmatch(key):
        return None if value in _ONLY.get(key, ()) else "which could fetch or run other code"
    if key in _TYPE_KEYS:
        kinds = registered(value) if isinstance(value, str) else []
        is_known = (kinds and all(map(_is_allowed, kinds))) or (key == "padding_mode" and value in _PADDINGS)
        return None if is_known else "which is not among the parts of mmground and mmdet that a folder may use"
    if isinstance(value, str) and value.startswith(OWN_FOLDER):
        return _own_file_fault(key, value.removeprefix(OWN_FOLDER), part, place, folder)
    if key == "name":
        return None if is_hub_name(value) else "which names neither a model on the hub nor an encoder in this folder"
    if key == "revision":
        return None if isinstance(value, str) and _HUB_NAME.fullmatch(value) else "which is no revision"
    if _names_a_file(key, value) or (isinstance(value, str) and not _WORDS.fullmatch(value)):
        return "which could name code, an address, or a file outside the folder"
    return None


def _names_a_file(key: str, value: Any) -> bool:
    is_a_part = isinstance(value, Mapping) and key.endswith(("config", "checkpoint"))  # an encoder's, or a hook
    return bool(_FILE_KEY.fullmatch(key) and value) and not (is_a_part or isinstance(value, (bool, float)))


def _own_file_fault(key: str, name: str, part: Mapping[str, Any], place: str, folder: Path) -> str | None:
    """Only this project's readers open a file of the folder: mmdet's would unpickle or run it."""
    refuse_links_out(folder, name)
    if key == "name" and name.startswith(f"{ENCODERS}/") and (folder / name).is_dir():
        return _encoder_fault(folder, name)
    kinds = registered(str(part.get("type")))
    if place == "load_from" or (key == "ann_file" and kinds and all(_is_ours(kind.__module__) for kind in kinds)):
        return None
    return "and only an encoder, a `GroundingDataset` and `load_from` may name a file of the folder"


def _encoder_fault(folder: Path, name: str) -> str | None:
    for path in (folder / name).iterdir():
        if path.name.startswith("."):
            continue  # a file manager's
        refuse_links_out(folder, f"{name}/{path.name}")
        if path.name not in ENCODER_FILES or not path.is_file():
            return f"whose {path.name} could run code"
        if path.name in (*ENCODER_SETTINGS, "special_tokens_map.json"):
            try:
                settings = json.loads(path.read_bytes())
            except (ValueError, RecursionError):
                return f"whose {path.name} is no JSON"
            if plain_encoder_settings(settings) != settings:
                return f"whose {path.name} names code or other files"
    return None


def plain_encoder_settings(value: Any) -> Any:
    """The content of one of transformers' JSON files, without the settings that name code or files."""
    if not isinstance(value, dict):
        return value
    return {
        key: plain_encoder_settings(item)
        for key, item in value.items()
        if not (_CODE_KEY.fullmatch(key) or _names_a_file(key, item) or (key == "backbone" and item))
    }
