"""Importing this module puts every shared component into mmdet's registries."""

from mmground import compat

compat.apply()  # before anything imports mmdet's models

from mmground import datasets, engine, metrics, models, transforms, visualization  # noqa: E402, F401
