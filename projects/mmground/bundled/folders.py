"""A model as a folder that can be handed over. Nothing in one is ever run."""

import ast
import json
import os
from operator import itemgetter
from pathlib import Path
from typing import Any

from mmground.errors import GroundingError

FORMAT_VERSION = 1
MANIFEST, CONFIG, WEIGHTS, CARD, PLOT = "model.json", "config.py", "weights.safetensors", "README.md", "curve.png"
ONNX_WEIGHTS = "weights.bin"  # in an export whose large tensors lie apart
READER = "reader.json"  # in an export: the tokenizer of a text encoder that has its own


def is_model_folder(model: object) -> bool:
    return isinstance(model, (str, os.PathLike)) and os.path.isfile(os.path.join(os.path.expanduser(model), MANIFEST))


def is_export(model: object) -> bool:
    """Whether this is the folder of `mmground export`."""
    return (
        isinstance(model, (str, os.PathLike))
        and Path(model, "model.onnx").expanduser().is_file()
        and not is_model_folder(model)
    )


def read_export_settings(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of an export's preprocessing.json."""
    path = Path(folder, "preprocessing.json").expanduser()
    try:
        settings = json.loads(path.read_bytes())
        version, *_ = itemgetter(
            "format_version", "resize", "channel_order", "mean", "std", "max_tokens", "score_threshold"
        )(settings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise GroundingError(f"{path}: not the settings of an export: {type(error).__name__}: {error}") from None
    if version != 1:
        raise GroundingError(f"{path}: this is format {version!r}, and this mmground reads 1; upgrade it")
    return settings


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's `format_version`, `classes`, `threshold`, `encoders` and `scores`."""
    path = folder.expanduser() / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version, classes, threshold = manifest["format_version"], manifest["classes"], manifest["threshold"]
    except (ValueError, KeyError, TypeError) as error:
        raise GroundingError(f"{path}: not the manifest of a model folder: {type(error).__name__}: {error}") from None
    if version != FORMAT_VERSION:
        raise GroundingError(
            f"{path}: this is format {version!r}, and this mmground reads {FORMAT_VERSION}; upgrade it"
        )
    if not (type(threshold) in (int, float) and 0 <= threshold <= 1):
        raise GroundingError(f'{path}: "threshold" is a score from 0 to 1, not {threshold!r}')
    if classes is not None and not (
        isinstance(classes, dict) and all(isinstance(each, str) for each in classes.values())
    ):
        raise GroundingError(f'{path}: "classes" is null, or an object from each name to its prompt')
    return manifest


def plain_config(source: str | bytes, name: object) -> dict[str, Any]:
    """The settings in the text of a dumped config, which is parsed and not run."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict":
            return dict(*map(value, node.args), **{str(item.arg): value(item.value) for item in node.keywords})
        if isinstance(node, ast.Dict):
            return dict(zip(map(value, node.keys), map(value, node.values), strict=True))
        if isinstance(node, (ast.List, ast.Tuple)):
            return (list if isinstance(node, ast.List) else tuple)(map(value, node.elts))
        return ast.literal_eval(node)

    try:
        lines: Any = ast.parse(source).body
        return {line.targets[0].id: value(line.value) for line in lines}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise GroundingError(f"{name}: this config may only give names plain values: {error}") from None
