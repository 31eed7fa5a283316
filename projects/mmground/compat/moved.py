"""Released import paths that have moved. An old path gives the very module that now holds its code."""

import importlib
import json
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType


@cache
def _table() -> dict[str, dict[str, str]]:
    with open(os.path.join(os.path.dirname(__file__), "moved.json"), encoding="utf-8") as file:
        return json.load(file)


class MovedFinder:
    """Finder and loader of the old paths. A module of a moved package goes with it, unless it has an entry."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(("mmground.", "dq_detr.")):
            return None
        modules, (package, _, last) = _table()["modules"], name.rpartition(".")
        home = modules.get(name) or (package in modules and f"{modules[package]}.{last}")
        return ModuleSpec(name, self, loader_state=home) if home else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(module.__spec__.loader_state)  # type: ignore[union-attr]
        for old, new in _table()["names"].items():
            if old.rpartition(".")[0] == home.__name__:
                setattr(home, old.rpartition(".")[2], getattr(home, new))
        sys.modules[module.__name__] = home
