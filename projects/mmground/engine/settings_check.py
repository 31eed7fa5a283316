"""Refusing weights that meet other settings or other encoders than those that they were trained with."""

import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmground.errors import GroundingError, warn
from mmground.models import hub
from mmground.models.pretrained import HFEncoder
from mmground.utils.catalog import MANIFEST, folder_of
from mmground.utils.config_text import plain_config
from mmground.utils.config_upgrade import upgrade_config
from mmground.utils.configs import config_in_file, image_transforms, registered

_SWITCH = "allow_other_settings"
# These change how a model trains, where it starts, which input it refuses or the rules around its trained weights.
_IGNORED = re.compile(
    "init_cfg|pretrained|frozen|frozen_stages|with_cp|revision|general_words|warm_start|train_cfg|feature_augment"
    "|criterion|matcher|denoising|norm_eval|requires_grad|non_blocking|max_tokens|truncate|calibration|_scope_|_delete_"
    "|split_lists|link_words|look_again|second_look|colour_table|with_rounds"
    "|.*dropout.*|drop_.*|(.*_)?loss(_.*)?|.*_weight"
)
_PARTS = re.compile(r".*\.(start|attention|refine)\..*")  # unset, they are the paper's, and then the keys must fit
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CHOSEN_FOR_A_TEST = ("model.test_cfg.", "test_pipeline.")


def _defaults(kind: object) -> dict[str, Any]:
    """Of a registered part's arguments, so that a setting which spells its default out is no change."""
    classes = [each for part in registered(str(kind))[:1] for each in reversed(getattr(part, "__mro__", ()))]
    arguments = (item for each in classes for item in inspect.signature(each.__init__).parameters.items())
    return {name: each.default for name, each in arguments if isinstance(each.default, (int, float, str, tuple))}


def _flat(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        value = {**_defaults(value["type"]), **value} if "type" in value else value
        items = [(key, item) for key, item in value.items() if not _IGNORED.fullmatch(str(key))]
    elif isinstance(value, (list, tuple)) and any(isinstance(item, (Mapping, list, tuple)) for item in value):
        items = list(enumerate(value))
    elif isinstance(value, str) and path.endswith(".type"):
        return {path: value.removeprefix("mmdet.")}
    else:
        return {} if value is None else {path: list(value) if isinstance(value, tuple) else value}
    return {name: leaf for key, item in items for name, leaf in _flat(item, f"{path}.{key}").items()}


def prediction_settings(cfg: Config) -> dict[str, Any]:
    """What decides a model's predictions beside its weights, by dotted name."""
    try:
        steps = image_transforms(cfg)
    except (GroundingError, AttributeError, LookupError, TypeError):  # using the pipeline says what is wrong with it
        steps = []
    return _flat(cfg.get("model"), "model") | _flat(steps, "test_pipeline")


def _is_hub_name(name: object) -> bool:
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and not hub.is_folder(name)


def _differs(key: str, theirs: Any, ours: Any) -> bool:
    if key.endswith(".name") and not (_is_hub_name(theirs) and _is_hub_name(ours)):
        return False  # an encoder's folder may move
    return theirs != ours and not (_PARTS.fullmatch(key) and None in (theirs, ours))


def check_settings(checkpoint: Mapping[str, Any], cfg: Config, source: object) -> None:
    """Refuse a config whose model is not the one in the checkpoint's stored config, where it has one of plain values.

    A change that was made on top of the config's file, and one to how the model is tested, gets a warning.
    """
    try:
        stored = Config(plain_config(checkpoint["meta"]["cfg"], source))
        upgrade_config(stored)
        theirs = prediction_settings(stored)
    except (AttributeError, LookupError, TypeError, ValueError):
        return
    ours = prediction_settings(cfg)
    keys = sorted(key for key in theirs.keys() | ours.keys() if _differs(key, theirs.get(key), ours.get(key)))
    if "model.type" not in theirs or not keys:
        return
    in_the_file = [key for key in keys if not key.startswith(_CHOSEN_FOR_A_TEST) and not cfg.get(_SWITCH)]
    if in_the_file and cfg.filename and Path(cfg.filename).is_file():
        in_file = prediction_settings(config_in_file(cfg.filename))
        in_the_file = [key for key in in_the_file if in_file.get(key) == ours.get(key)]
    keys = in_the_file or keys
    shown = "; ".join(f"{key} was {theirs.get(key, 'unset')} and is {ours.get(key, 'unset')}" for key in keys[:4])
    more = f"; and {len(keys) - 4} more" if len(keys) > 4 else ""
    message = f"{source}: these weights were trained with other settings: {shown}{more}"
    if in_the_file:
        raise GroundingError(f"{message}. Use the config that they were trained with, or set `{_SWITCH}=True`")
    warn(message)


def check_encoders(model: Any, weights: Path) -> None:
    """Refuse a model that lacks one of the encoders whose checksums the weights' model folder keeps."""
    if not (folder := folder_of(weights)):
        return
    found = {part.checksum() for part in model.modules() if isinstance(part, HFEncoder)}
    try:
        encoders = json.loads((folder / MANIFEST).read_bytes()).get("encoders", {})
        checksums = {place: str(encoder["checksum"]) for place, encoder in encoders.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise GroundingError(f"{folder / MANIFEST}: not the manifest of a model folder: {error!r}") from None
    for place, encoder in encoders.items():
        if checksums[place] not in found:
            name = "@".join(str(encoder[key]) for key in ("name", "revision") if encoder.get(key))
            raise GroundingError(
                f"{weights}: `{place}` is not the encoder that these weights were trained with, {name}; "
                "name that one in the config, or download it again"
            )
