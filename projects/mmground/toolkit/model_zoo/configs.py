"""Reading a config. A config file is a program and is run; the config of a model folder is only parsed."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmground.errors import GroundingError
from mmground.formats.class_lists import by_asked_name, with_known_prompts
from mmground.toolkit.model_zoo import schema
from mmground.toolkit.model_zoo.folders import read_manifest, refuse_links_out
from mmground.toolkit.model_zoo.validation import validate_settings
from mmground.utils.cache import cache_folder
from mmground.utils.catalog import CONFIG, MANIFEST, WEIGHTS, bundled_file, folder_of
from mmground.utils.config_text import plain_config
from mmground.utils.config_upgrade import upgrade_config
from mmground.utils.configs import PlainConfig, config_in_file, import_parts, innermost_dataset, with_folder_paths
from mmground.utils.files import PathLike

RUNTIME = {
    "runner_type": "mmdet.GroundingRunner",
    "visualizer": {"type": "GroundingVisualizer", "vis_backends": [{"type": "LocalVisBackend"}]},
}
# A folder does not choose who reads its weights or where files go. Resuming deletes files that a checkpoint names.
_NOT_ITS_CHOICE = (*RUNTIME, "work_dir", "feature_cache", "resume", "class_prompts")
# A folder keeps these in its manifest, and not in its config.
MANIFEST_SETTINGS = ("score_threshold", "class_thresholds", "nms_thresholds", "tile", "history")
_OF_THE_MODEL = (
    *("_base_", "custom_imports", "default_scope", "model", "weight_keys", "export_weights_apart"),
    *MANIFEST_SETTINGS,
)


def read_config(path: PathLike, trust: bool = False, for_training: bool = False) -> Config:
    """The upgraded config in a file. Its `custom_imports` are left to `import_parts`.

    Args:
        trust: Let a model folder name any module, part and file.
        for_training: Of a model folder, also take the settings that train and test it, and not only the model's.
    """
    if folder := folder_of(path):
        return _folder_config(folder, trust, for_training)
    return config_in_file(path)


def _folder_config(folder: Path, trust: bool, for_training: bool) -> Config:
    path = folder / CONFIG
    trust = trust or folder.parent == bundled_file("")
    if not trust:
        refuse_links_out(folder, MANIFEST, CONFIG, WEIGHTS)
    if not path.is_file():
        raise GroundingError(f"{path}: the model folder lacks this file")
    manifest, settings = read_manifest(folder), plain_config(path.read_bytes(), path)
    if for_training and "test_cfg" not in settings:
        raise GroundingError(f"{folder}: this folder holds a model and no training settings; give a config")
    try:
        upgrade_config(settings)
        settings = settings if for_training else model_settings(settings)
        prefixes = (settings.get("weight_keys") or {}).values()
        if not isinstance(settings["model"], dict) or not all(type(item) is str for each in prefixes for item in each):
            raise TypeError("`model` is a dict, and `weight_keys` has lists of prefixes")
    except (AttributeError, KeyError, IndexError, TypeError) as error:
        raise GroundingError(f"{path}: not the config of a model: {type(error).__name__}: {error}") from None
    if not trust:
        settings = _validated(settings, schema.TRAINING if for_training else schema.MODEL, folder)
    settings = copy.deepcopy(RUNTIME) | with_folder_paths(settings, folder)
    settings |= {"class_prompts": manifest.classes, "score_threshold": manifest.threshold}
    settings |= {key: value for key, value in manifest.model_dump(include=set(MANIFEST_SETTINGS)).items() if value}
    try:
        return PlainConfig(settings, filename=str(path))
    except (KeyError, ValueError) as error:  # a name that mmengine reserves, or a file that is not UTF-8
        raise GroundingError(f"{path}: cannot read the config: {error}") from None


def _validated(settings: Mapping[str, Any], kinds: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The settings of a folder that is not trusted. Each one is checked, or else left out."""
    kept = {key: value for key, value in settings.items() if key not in (*_NOT_ITS_CHOICE, *MANIFEST_SETTINGS)}
    kept["model"] = without_start(kept["model"])
    validate_settings({"custom_imports": kept.get("custom_imports")}, kinds, folder)
    import_parts(kept, folder / CONFIG)
    validate_settings(kept, kinds, folder)
    kept["default_scope"] = "mmdet"  # in any other, a listed part is not found, and its name is imported as a module
    if settings.get("feature_cache"):
        kept["feature_cache"] = {"root": str(cache_folder("features")), "amp": True}
    return kept


def model_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a trained model needs to predict: no data, no schedule, and nothing about where its training started."""
    kept = {key: value for key, value in settings.items() if key in _OF_THE_MODEL}
    if pipeline := innermost_dataset(settings).get("pipeline") or settings.get("test_pipeline"):
        kept["test_dataloader"] = {"dataset": {"pipeline": pipeline}}
    return {**kept, "model": without_start(settings.get("model"))}


def class_settings(cfg: Config, classes: Mapping[str, str] | None) -> dict[str, Any]:
    """A config's class prompts and its thresholds by class. `classes` replace its own, and keep what was tuned."""
    known = dict(cfg.get("class_prompts") or {})
    tuned = {key: dict(cfg.get(key) or {}) for key in ("class_thresholds", "nms_thresholds")}
    if not classes:
        return {"class_prompts": known, **tuned}
    requested = with_known_prompts(classes, known)
    known = requested | known  # a threshold of a class without a prompt goes by its name
    tuned = {key: by_asked_name(values, known, requested) for key, values in tuned.items()}
    return {"class_prompts": requested, **tuned}


def without_start(model: Any) -> Any:
    """A model's config without the files and addresses of its initial weights, which trained ones replace."""
    if isinstance(model, Mapping):
        return {
            key: without_start(value)
            for key, value in model.items()
            if key not in ("init_cfg", "warm_start") and not (key == "pretrained" and not isinstance(value, bool))
        }
    return type(model)(map(without_start, model)) if isinstance(model, (list, tuple)) else model
