"""The one path of inference: queries, prepared images, stages, instances. Import each part from its own module."""

import importlib.util

from mmground.errors import GroundingError


def require_onnx(purpose: str) -> None:
    """An install without dependencies, as on the classic stack, may lack the two packages."""
    if missing := [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise GroundingError(f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
