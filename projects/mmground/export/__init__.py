"""Writing models as ONNX. `mmground.export.bundle.export_model` is the entry."""

from mmground.runtime import require_onnx as require_onnx
