"""From a function of a model to an ONNX graph."""

import copy
import inspect
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from mmground.errors import GroundingError, first_line

OPSET = 17  # the first with LayerNormalization, and the last that torch 2.1 writes


@dataclass
class Graph:
    """An ONNX model that takes its weights as further inputs, so that large ones are copied as seldom as possible."""

    model: onnx.ModelProto
    weights: dict[str, np.ndarray]
    left_out: frozenset[str] = frozenset()  # weights that stay inputs for good

    def nodes_leading_to(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        """The nodes that some tensors depend on, last first."""
        needed, nodes = set(names), []
        for node in reversed(self.model.graph.node):
            if needed.intersection(node.output):
                needed.update(names_read(node))
                nodes.append(node)
        return nodes

    def with_weights(self) -> onnx.ModelProto:
        """The model with its weights inside, and without the nodes and weights that no output needs."""
        model = copy.deepcopy(self.model)
        outputs = {output.name for output in model.graph.output}
        nodes = self.nodes_leading_to(outputs)
        needed = outputs.union(*map(names_read, nodes))
        del model.graph.node[:], model.graph.input[:]
        model.graph.node.extend(reversed(nodes))
        model.graph.input.extend(value for value in self.model.graph.input if value.name not in self.weights)
        for name, array in self.weights.items():
            if name in needed and name in self.left_out:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
            elif name in needed:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model


def names_read(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node reads, also from inside its branches."""
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in names_read(child)]
    return [*node.input, *inner]


class _Call(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


@torch.no_grad()
def trace(
    model: nn.Module,
    function: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    axes: Mapping[str, Mapping[int, str]],
) -> Graph:
    """Trace `function(*inputs.values())`, which uses the weights of `model`. `axes` names the axes of any size.

    This is torch's TorchScript exporter, the one that every supported version has. It may freeze a size without an
    error, so whoever uses the graph compares it with the model at other sizes.
    """
    call, file = _Call(model, function).eval(), io.BytesIO()
    options: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                call,
                tuple(inputs.values()),
                file,  # type: ignore[arg-type]
                export_params=False,
                do_constant_folding=False,
                opset_version=OPSET,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: dict(sizes) for name, sizes in axes.items()},
                **options,
            )
    except RuntimeError as error:
        raise GroundingError(f"{type(model).__name__} cannot be written as ONNX: {first_line(error)}") from error
    traced, state = onnx.load_model_from_string(file.getvalue()), call.state_dict(keep_vars=True)
    names = [value.name for value in traced.graph.input if value.name not in inputs]
    return Graph(traced, {name: state[name].detach().numpy() for name in names})
