"""Importing this module puts every shared component into mmdet's registries."""

import importlib

from mmground import compat

compat.apply()  # before anything imports mmdet's models

for _package in ("cache", "datasets", "engine", "metrics", "models", "transforms", "visualization"):
    importlib.import_module(f"mmground.{_package}")
