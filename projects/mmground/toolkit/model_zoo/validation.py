"""Checking a model folder's settings against the closed lists in `schema`, before anything is built.

mmengine imports and calls whatever a `type` names, and many parts open the files and addresses in their settings. So
each value must be of the kind that is listed for its place, and a place that is not listed is refused.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mmground.errors import GroundingError
from mmground.toolkit.model_zoo.folders import IF_TRUSTED, refuse_links_out
from mmground.toolkit.model_zoo.schema import NAMED, PACKAGES, Parts
from mmground.utils.catalog import CONFIG
from mmground.utils.config_text import OWN_FOLDER
from mmground.utils.configs import registered

_OUR_PACKAGES = {name.partition(".")[0] for name in PACKAGES}


def validate_settings(settings: Mapping[str, Any], allowed: Mapping[str, Any], folder: Path) -> None:
    """Refuse the settings of a folder unless `allowed` lists all of them. The parts must have been imported."""
    for place, value, fault in _faults(settings, allowed, "", folder):
        raise GroundingError(f"{folder / CONFIG}: `{place.lstrip('.')}` is {value!r:.80}: {fault}. {IF_TRUSTED}")


def _faults(value: Any, kind: Any, place: str, folder: Path) -> Iterator[tuple[str, Any, str]]:
    """The place, the value and the cause of each misfit."""
    if isinstance(kind, list):
        if not isinstance(value, (list, tuple)):
            yield place, value, "it must be a list"
            return
        for number, item in enumerate(value):
            yield from _faults(item, kind[0], f"{place}.{number}", folder)
    elif isinstance(kind, dict):
        if not isinstance(value, Mapping):
            yield place, value, "it must be a dict"
            return
        if isinstance(kind, Parts):
            if (kind := _settings_of(kind, value)) is None:
                yield f"{place}.type", value.get("type"), "a folder may not use this part here, or lacks its import"
                return
            value = {key: item for key, item in value.items() if key != "type"}
        for key, item in value.items():
            if key not in kind:
                yield f"{place}.{key}", item, "a folder may not have this setting"
            elif item is not None:
                yield from _faults(item, kind[key], f"{place}.{key}", folder)
    else:
        try:
            _adapter(kind).validate_python(value)
        except ValidationError as error:
            yield place, value, error.errors()[0]["msg"]
            return
        if get_origin(kind) is Annotated:  # a file of the folder
            refuse_links_out(folder, value.removeprefix(OWN_FOLDER))


def _settings_of(parts: Parts, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The kinds of a part's settings, or None if it is not among `parts`.

    Without a `type` its parent chooses one, so it may have the settings of any.
    """
    names = [str(config["type"]).removeprefix("mmdet.")] if "type" in config else list(parts)
    found = [parts[name] for name in names if parts.get(name) is not None]
    found += [_arguments(part) for name in names if name in parts and parts[name] is None for part in registered(name)]
    return {key: kind for settings in found for key, kind in settings.items()} if found else None


@cache
def _arguments(part: Any) -> dict[str, Any]:
    """The arguments of one of this project's parts, and of its bases here, that are plain or listed in `NAMED`."""
    ours = [base for base in reversed(part.__mro__) if base.__module__.partition(".")[0] in _OUR_PACKAGES]
    signatures = [inspect.signature(base.__init__, eval_str=True) for base in ours if "__init__" in vars(base)]
    hints = {name: each.annotation for signature in signatures for name, each in signature.parameters.items()}
    plain = {name: hint for name, hint in hints.items() if _is_plain(hint)}
    return {name: NAMED[name] for name in hints if name in NAMED} | plain


def _is_plain(hint: Any) -> bool:
    """Whether a type holds only flags, numbers and words of a fixed choice."""
    if get_origin(hint) in (Union, UnionType, Sequence, list, tuple):
        return all(item is ... or _is_plain(item) for item in get_args(hint))
    return hint in (bool, int, float, NoneType) or get_origin(hint) is Literal


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))
