"""Applies each remedy that changes a module of the stack, as soon as a program has imported that module."""

import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REMEDIES = {
    "mim.cli": "mim_download:install",
    "mmdet.apis": "mmdet_tools:give_phrases",
    "mmdet.datasets": "mmdet_tools:restore_numpy_long",
    "mmdet.evaluation": "mmdet_tools:dump_ground_truth",
    "mmdet.models": "mmdet_tools:repair_models_on_use",
    "mmengine.analysis": "mmdet_tools:count_attention",
    "mmengine.config": "mmdet_tools:inherit_bases",
}


def _apply(module: ModuleType) -> None:
    pkgutil.resolve_name(f"mmground.compat.{_REMEDIES[module.__name__]}")(module)


class AfterImportFinder:
    """Finds the listed modules as Python does, and has their loader end with the remedy."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name not in _REMEDIES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _apply(module)

        loader.exec_module = exec_module
        return spec


def install() -> None:
    """Insert the finder, once, and repair the modules that are imported already."""
    if not any(isinstance(finder, AfterImportFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, AfterImportFinder())
        for name in _REMEDIES.keys() & sys.modules.keys():
            _apply(sys.modules[name])
