"""The ranges of a graph's tensors on some samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from torch import Tensor

from mmground.toolkit.deploy.sessions import Session, session_options
from mmground.toolkit.deploy.tracing import Graph

_STATISTICS = ("Min", "Max", "Mean")


@dataclass
class Range:
    """The least, the greatest and the mean value of each channel of a tensor."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    @property
    def amplitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


def measure_ranges(
    graph: Graph, widths: Mapping[str, int], samples: Sequence[Mapping[str, Tensor]]
) -> dict[str, Range]:
    """The ranges of the (..., C) tensors whose `widths` are given.

    Each tensor is reduced as soon as it is made, so this takes no more memory than a plain run.
    """
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.node[:], model.graph.output[:]
    observed: list[str] = []

    def observe(names: Iterable[str]) -> None:
        for name in (name for name in names if name in widths):
            observed.append(name)
            model.graph.node.extend(_reductions(name, widths[name]))
            model.graph.output.extend(helper.make_empty_tensor_value_info(f"{name}:{end}") for end in _STATISTICS)

    observe(value.name for value in graph.model.graph.input)
    for node in graph.model.graph.node:
        model.graph.node.append(node)
        observe(node.output)
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the order as written
    options.enable_cpu_mem_arena = options.enable_mem_reuse = False
    session = Session(model.SerializeToString(), options)
    weights = {name: torch.from_numpy(array).contiguous() for name, array in graph.weights.items()}
    ends = [torch.stack(values) for values in zip(*(session({**weights, **one}) for one in samples), strict=True)]
    return {
        name: Range(low.amin(0).numpy(), high.amax(0).numpy(), mean.mean(0).numpy())
        for name, low, high, mean in zip(observed, ends[::3], ends[1::3], ends[2::3], strict=True)
    }


def _reductions(name: str, width: int) -> list[onnx.NodeProto]:
    shape, rows = f"{name}:shape", f"{name}:rows"
    return [
        helper.make_node("Constant", [], [shape], value_ints=[-1, width]),
        helper.make_node("Reshape", [name, shape], [rows]),
        *(helper.make_node(f"Reduce{end}", [rows], [f"{name}:{end}"], axes=[0], keepdims=0) for end in _STATISTICS),
    ]
