"""Convolutions in int8, by ONNX Runtime's quantiser. Their maps take calibrated scales, and stay bytes in between."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import onnx
from onnx import numpy_helper
from torch import Tensor

from mmground.toolkit.deploy.graph_editing import Rewriter, attributes
from mmground.toolkit.deploy.tracing import Graph

_BETWEEN = ("Add", "Relu", "LeakyRelu", "MaxPool")
_LONGEST_SIDE = 400  # of a calibration run, which keeps all of its maps in memory


def quantise_convolutions(
    graph: Graph, outputs: Collection[str], samples: Sequence[Mapping[str, Tensor]], saturates: bool
) -> Graph:
    """The graph with the convolutions of those outputs in int8. Where sums saturate, weights get 7 bits."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    rewriter, in_bytes = Rewriter(graph), set[str]()
    for node in rewriter.old:
        output = node.output[0]
        if output in outputs or (node.op_type in _BETWEEN and in_bytes.issuperset(node.input)):
            others = map(rewriter.constant, node.input[1:]) if output in outputs else node.input[1:]
            rewriter.add(node.op_type, node.input[0], *others, output=output, name=output, **attributes(node))
            in_bytes.add(output)
        elif node.op_type == "MaxPool" and len(node.output) == 1:
            # The runtime would move the next rounding before it, and pool bytes thirty times as slowly.
            pooled = rewriter.add("MaxPool", *node.input, **attributes(node))
            rewriter.add("Max", pooled, pooled, output=output)
        else:
            rewriter.nodes.append(node)
    named = rewriter.result()
    named.left_out = frozenset(graph.weights)  # the quantiser would copy them several times
    model = named.with_weights()
    inputs = [value.name for value in model.graph.input]
    feeds = (
        {name: piece[name].contiguous().numpy() if name in piece else graph.weights[name] for name in inputs}
        for sample in samples
        for piece in _pieces(sample)
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(logging, "warning"):  # it gives general advice
        quantize_static(
            model,
            path := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            QuantFormat.QOperator,
            op_types_to_quantize=["Conv", *_BETWEEN],
            nodes_to_quantize=list(in_bytes),
            per_channel=True,
            reduce_range=saturates,
            activation_type=QuantType.QUInt8,
        )
        model = onnx.load(path)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    del model.graph.initializer[:]
    return Graph(model, graph.weights | weights, graph.left_out)


def _pieces(sample: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
    if "pixels" not in sample:
        yield sample
        return
    down, across = (-(-side // _LONGEST_SIDE) for side in sample["pixels"].shape[2:])
    for strip in sample["pixels"].chunk(down, 2):
        yield from ({**sample, "pixels": piece} for piece in strip.chunk(across, 3))
