"""Writing models as ONNX. `mmground.toolkit.deploy.export.bundle.export_model` is the entry."""
