"""Running an ONNX model on the CPU."""

import os
import tempfile
from collections.abc import Mapping

import onnx
import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as state
from torch import Tensor

# ONNX Runtime's errors have no base class of their own.
RUNTIME_ERRORS = tuple(kind for kind in vars(state).values() if isinstance(kind, type) and issubclass(kind, Exception))


def session_options() -> onnxruntime.SessionOptions:
    """Options for a session that takes turns with torch and with other sessions, on inputs of many sizes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads give their core back
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
    options.log_severity_level = 4  # errors are raised
    return options


def simplified(model: bytes) -> onnx.ModelProto:
    """A model with its constants folded and no new kind of operator. ONNX Runtime then loads it in half the time."""
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = os.path.join(folder, "model.onnx")
        Session(model, options)
        result = onnx.load(path)
    used = {"", *(node.domain for node in result.graph.node)}
    for opset in [opset for opset in result.opset_import if opset.domain not in used]:
        result.opset_import.remove(opset)
    return result


class Session:
    """An ONNX Runtime session from tensors to tensors."""

    def __init__(self, model: bytes | os.PathLike[str], options: onnxruntime.SessionOptions | None = None) -> None:
        source = model if isinstance(model, bytes) else os.fspath(model)
        self.runtime = onnxruntime.InferenceSession(source, options or session_options(), ["CPUExecutionProvider"])
        inputs = *self.runtime.get_inputs(), *self.runtime.get_overridable_initializers()
        self.inputs = [value.name for value in inputs]
        self.runtime.disable_fallback()  # it would print to standard output, and try the same CPU again
        self.metadata = self.runtime.get_modelmeta().custom_metadata_map

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """The outputs. The exporter drops an input that the model does not read, and so does this call."""
        arrays = {name: inputs[name].contiguous().numpy() for name in self.inputs}
        return tuple(map(torch.from_numpy, self.runtime.run(None, arrays)))
