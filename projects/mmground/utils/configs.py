"""Reading config files, and finding the settings in them that runs and inference share."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mmdet.registry  # noqa: F401
import mmengine.registry
from mmengine.config import Config
from mmengine.registry import DefaultScope, Registry
from mmengine.utils import import_modules_from_strings

from mmground.errors import GroundingError
from mmground.utils.catalog import folder_of
from mmground.utils.config_text import OWN_FOLDER, config_text, plain_config
from mmground.utils.config_upgrade import upgrade_config
from mmground.utils.files import PathLike

_LOADERS = ("LoadGroundingImage", "LoadImageFromFile", "LoadAnnotations")


class PlainConfig(Config):
    """A config of plain values, whose dump keeps every text as it is."""

    @property
    def pretty_text(self) -> str:
        return config_text(self.to_dict())


def config_in_file(path: PathLike) -> Config:
    """The upgraded settings of a config file, without its `custom_imports` done.

    A model folder's config is parsed and never run. Nothing here validates it: the toolkit's `read_config` does.
    """
    try:
        if folder := folder_of(path):
            cfg = Config(with_folder_paths(plain_config(Path(path).read_bytes(), path), folder))
        else:
            cfg = Config.fromfile(path, import_custom_modules=False)
    except Exception as error:  # a config is a program, and fails in any way
        raise GroundingError(f"{path}: cannot read the config: {type(error).__name__}: {error}") from None
    upgrade_config(cfg)
    return cfg


def with_folder_paths(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A copy of a model folder's settings, in which the paths of its files are absolute."""

    def absolute(key: object, value: Any) -> Any:
        is_path = key != "class_template" and isinstance(value, str) and value.startswith(OWN_FOLDER)
        return str(folder.absolute() / value.removeprefix(OWN_FOLDER)) if is_path else value

    return map_settings(settings, absolute)


def map_settings(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy with `change(key, value)` for each setting, the inner ones first. Class prompts are no settings."""
    if isinstance(value, Mapping):
        return {
            key: item if key == "class_prompts" else change(key, map_settings(item, change))
            for key, item in value.items()
        }
    return type(value)(map_settings(item, change) for item in value) if isinstance(value, (list, tuple)) else value


def import_parts(cfg: Any, name: object) -> None:
    """Do a config's `custom_imports`."""
    try:
        import_modules_from_strings(**(cfg.get("custom_imports") or {"imports": []}))
    except (ImportError, TypeError) as error:
        raise GroundingError(f"{name}: `custom_imports` failed: {error.__context__ or error}") from None


def registered(name: str) -> list[Any]:
    """The classes that a `type` stands for, by name or by path. Unlike `Registry.get`, this imports nothing."""
    module, _, last = name.rpartition(".")
    if module not in ("", "mmdet", "mmengine"):
        return [part] if (part := getattr(sys.modules.get(module), "__dict__", {}).get(last)) else []
    roots = [value for value in vars(mmengine.registry).values() if isinstance(value, Registry)]
    registries = [*roots, *(root.children["mmdet"] for root in roots if "mmdet" in root.children)]
    return [registry.module_dict[last] for registry in registries if last in registry.module_dict]


def config_scope(cfg: Config) -> Any:
    """A context in which the config's `type` names are looked up in its own scope."""
    return DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmdet")


def innermost_dataset(cfg: Config, loader: str = "test_dataloader") -> Any:
    """The config of a loader's data set, inside any wrappers; of several, the first."""
    dataset = (cfg.get(loader) or {}).get("dataset") or {}
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def image_transforms(cfg: Config) -> list[Any]:
    """The steps of the test pipeline, without those that read files or annotations."""
    pipeline = innermost_dataset(cfg).get("pipeline") or cfg.get("test_pipeline")
    if not pipeline:
        raise GroundingError(f"{cfg.filename or 'the config'}: inference needs a `test_dataloader` or `test_pipeline`")
    return [step for step in pipeline if step_name(step) not in _LOADERS]


def step_name(step: Any) -> str:
    """The class name of a pipeline's step, without a scope."""
    kind = step["type"] if isinstance(step, Mapping) else type(step)
    return getattr(kind, "__name__", kind).rpartition(".")[2]
