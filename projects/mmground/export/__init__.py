"""Writing models as ONNX. `mmground.export.bundle.export_model` is the entry."""
