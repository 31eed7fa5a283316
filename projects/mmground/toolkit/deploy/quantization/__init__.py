"""Rewriting an ONNX graph to compute in int8."""
