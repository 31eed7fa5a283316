"""ONNX export, and the backends of `--fast`: ONNX Runtime, int8 and half precision."""

import importlib.util

from mmground.errors import GroundingError


def missing_onnx() -> list[str]:
    """An install without dependencies, as on the classic stack, may lack the two packages."""
    return [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]


def require_onnx(purpose: str) -> None:
    if missing := missing_onnx():
        raise GroundingError(f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
