"""Visual grounding for MMDetection. Importing this package is light; `mmground.register` fills the registries."""

import importlib
from typing import Any

__version__ = "0.2.0"
__all__ = ["ExportedInferencer", "GroundingError", "GroundingInferencer", "config_path", "to_detections"]

_HOMES = {
    "ExportedInferencer": "mmground.toolkit.inference.exported",
    "GroundingError": "mmground.errors",
    "GroundingInferencer": "mmground.toolkit.inference.inferencer",
    "config_path": "mmground.utils.catalog",
    "to_detections": "mmground.toolkit.inference.supervision",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmground' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
