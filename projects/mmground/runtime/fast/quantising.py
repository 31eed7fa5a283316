"""A traced graph in int8, where that pays.

Convolutions take calibrated scales and stay in 8 bits from one to the next. Matrix products scale their input as
they run. ONNX Runtime's own quantiser is not used: it has no scale for each token, without which a text's result
depends on its batch, and it holds several copies of the weights in memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from mmground.runtime.fast.calibration import Range, measure_ranges
from mmground.runtime.fast.rewriting import RUNTIME_DOMAIN, Rewriter, attributes
from mmground.runtime.fast.rounding import Bytes, channel_balance, round_convolution, round_weights
from mmground.runtime.tracing import Graph, names_read

MIN_STAGE_WEIGHTS = 1_000_000  # in a smaller stage the conversions cost what the products gain
MIN_VISION_WEIGHTS = 50_000_000  # a smaller vision transformer has no precision to spare
MIN_MATRIX_WEIGHTS = 256 * 256
_GELU_LEAST, _GELU_ZERO = -0.18, 32
_BETWEEN_CONVOLUTIONS = ("Add", "LeakyRelu", "MaxPool")


class Quantiser(Rewriter):
    """Finds the layers that gain from int8, and rewrites them.

    Args:
        limit: The largest weight. Without VNNI, x86 adds pairs of products in 16 bits, which hold up to 64.
        stage: "image", "text" or "head".
        ends: The stage's outputs, in a graph that holds more than the stage.
    """

    def __init__(self, graph: Graph, limit: int, stage: str, ends: Iterable[str] = ()) -> None:
        super().__init__(graph)
        self.stage_nodes = self._leading_to(set(ends) or self.outputs)
        self.limit = limit
        self.stage = stage
        self.convolutions = self._layers("Conv")
        self.products = self._layers("MatMul")
        if stage == "image":  # without VNNI, scaling each token costs a vision transformer most of the gain
            gains = limit == 127 and sum(weight.size for weight in self.products.values()) >= MIN_VISION_WEIGHTS
            self.products = {name: self.products[name] for name in self._before_norms() & self.products.keys() if gains}
        # A transformer head has as many tokens, and does with one scale for a tensor; it then takes one row a call.
        self.per_token = stage != "head" or bool(self.convolutions)
        self.ranges: dict[str, Range] = {}
        self.balances: dict[str, np.ndarray] = {}
        self.bytes: dict[str, Bytes] = {}
        self.only_bytes: set[str] = set()
        self.tokens: dict[str, Any] = {}

    @property
    def pays(self) -> bool:
        return bool(self.convolutions or self.products)

    def _layers(self, op_type: str) -> dict[str, np.ndarray]:
        """The weights of the chosen nodes, by their output. The last layer before an output keeps its precision."""
        layers = {}
        feeds_layer: set[str] = set()
        for node in self.stage_nodes:
            weight = self.constant(node.input[1]) if node.op_type in ("Conv", "MatMul") else None
            is_inner = feeds_layer.intersection(node.output)
            if is_inner and weight is not None and node.op_type == op_type and self._suits(node, weight):
                layers[node.output[0]] = weight
            if is_inner or weight is not None:
                feeds_layer.update(names_read(node))
        least = MIN_STAGE_WEIGHTS * (20 if self.stage == "text" else 1)  # a text has few tokens to gain on
        return layers if sum(weight.size for weight in layers.values()) >= least else {}

    def _leading_to(self, names: set[str]) -> list[onnx.NodeProto]:
        """The nodes that some tensors depend on, last first."""
        names, nodes = set(names), []
        for node in reversed(self.old):
            if names.intersection(node.output):
                names.update(names_read(node))
                nodes.append(node)
        return nodes

    def _before_norms(self) -> set[str]:
        """The tensors that some layer norm depends on. What follows the last one is a head, such as that of boxes."""
        norms = {node.output[0] for node in self.stage_nodes if node.op_type == "LayerNormalization"}
        return {node.output[0] for node in self._leading_to(norms)}

    def _suits(self, node: onnx.NodeProto, weight: np.ndarray) -> bool:
        if node.op_type == "MatMul":
            # The second layer of a text encoder's feed-forward network would cause four fifths of its error.
            is_delicate = self.stage == "text" and len(weight) > weight.shape[-1]
            return weight.ndim == 2 and weight.size >= MIN_MATRIX_WEIGHTS and not is_delicate
        has_fixed_bias = len(node.input) < 3 or self.constant(node.input[2]) is not None
        is_dense = attributes(node).get("group", 1) == 1
        return weight.ndim == 4 and weight.shape[1] >= 16 and is_dense and has_fixed_bias

    def quantise(self, samples: Sequence[Mapping[str, Tensor]]) -> Graph:
        """The int8 graph, calibrated on `samples`."""
        steps, tensors = self._byte_steps(), set()
        for output, end in steps.items():
            tensors.update([end, self.producer[output].input[0]])
        widths = {self.producer[output].input[0]: len(weight) for output, weight in self.products.items()}
        self.ranges = measure_ranges(self.graph, tensors, widths if self.per_token else {}, samples)
        self._balance_maps(steps)
        done: set[str] = set()
        for node in self.old:
            output = node.output[0]
            if output in steps:
                self._in_bytes(node, steps[output])
                done.add(steps[output])
            elif output not in done:
                self._restore(names_read(node))
                if output in self.products:
                    done.add(self._product(node))
                else:
                    self.nodes.append(node)
        self._restore(sorted(self.outputs))
        return self.result()

    def _byte_steps(self) -> dict[str, str]:
        """The output of each node that runs on bytes, and that of the ReLU which the rounding does for it, if any."""
        steps: dict[str, str] = {}
        ends: set[str] = set()
        for node in self.old:
            output = node.output[0]
            if output in self.convolutions or (node.op_type in _BETWEEN_CONVOLUTIONS and ends.issuperset(node.input)):
                relu = self.only_reader(output, "Relu") if node.op_type in ("Conv", "Add") else None
                steps[output] = (relu or node).output[0]
                ends.add(steps[output])
        return steps

    def _balance_maps(self, steps: dict[str, str]) -> None:
        """The tensors around a sum or an activation must have one balance; a convolution can change it for free."""
        groups = DisjointSet(self.ranges)
        for output, end in steps.items():
            if output not in self.convolutions:
                for name in self.producer[output].input:
                    groups.merge(name, end)
        for group in groups.subsets():
            amplitude = np.max([self.ranges[name].amplitude for name in group], 0)
            self.balances.update(dict.fromkeys(group, channel_balance(amplitude, amplitude.max() / 25)))

    def _new_bytes(self, name: str) -> Bytes:
        self.bytes[name] = Bytes.covering(f"{name}:bytes", self.ranges[name], self.balances[name])
        return self.bytes[name]

    def _as_bytes(self, name: str) -> Bytes:
        if name not in self.bytes:
            rounded = self._new_bytes(name)
            balanced = self.add("Mul", name, 1 / rounded.balance[None, :, None, None])
            self.add("QuantizeLinear", balanced, rounded.scale, rounded.zero, output=rounded.name)
        return self.bytes[name]

    def _restore(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.only_bytes:
                self.only_bytes.remove(name)
                balanced = self.add("DequantizeLinear", *self.bytes[name].parts)
                self.add("Mul", balanced, self.bytes[name].balance[None, :, None, None], output=name)

    def _in_bytes(self, node: onnx.NodeProto, end: str) -> None:
        source, result = self._as_bytes(node.input[0]), self._new_bytes(end)
        options = {"output": result.name, **attributes(node)}
        if node.op_type == "Conv":
            weight, mean = self.convolutions[node.output[0]], self.ranges[node.input[0]].mean
            bias = np.asarray(self.constant(node.input[2]) if len(node.input) > 2 else np.zeros(len(weight)))
            weight, scale, bias = round_convolution(weight, bias, mean, source, result, self.limit)
            zeros = np.zeros(len(scale), np.int8)
            self.add("QLinearConv", *source.parts, weight, scale, zeros, result.scale, result.zero, bias, **options)
        elif node.op_type == "MaxPool":
            result.scale, result.zero = source.scale, source.zero
            self.add("MaxPool", source.name, **options)
        else:
            inputs = [part for name in node.input for part in self.bytes[name].parts]
            self.add(f"QLinear{node.op_type}", *inputs, result.scale, result.zero, domain=RUNTIME_DOMAIN, **options)
        self.only_bytes.add(end)

    def _product(self, node: onnx.NodeProto) -> str:
        """Write a matrix product with its bias, and return the output."""
        source, output = node.input[0], node.output[0]
        weight = self.products[output]
        bias = np.zeros(weight.shape[1], np.float32)
        if total := self.only_reader(output, "Add"):
            other = self.constant(total.input[total.input[0] == output])
            if other is not None and other.shape == bias.shape:
                bias, output = other, total.output[0]
        if not self.per_token:
            rounded, scale = round_weights(weight.T, self.limit)
            inputs: tuple[object, ...] = (source, rounded.T, scale, "", bias)
            return self.add("DynamicQuantizeMatMul", *inputs, output=output, domain=RUNTIME_DOMAIN)
        (tokens, step, zero), sizes, balance = self._token_bytes(source)
        rounded, scale = round_weights(weight.T * balance, 127)
        bias = bias + (weight.T - rounded * scale[:, None] / balance) @ self.ranges[source].mean
        zeros: np.ndarray = np.zeros_like(scale, np.int8)
        if self.limit < 127:  # unsigned weights take a kernel that is a little slower, and cannot saturate
            rounded, zeros = ((values.astype(np.int16) + 128).astype(np.uint8) for values in (rounded, zeros))
        inputs = (tokens, rounded.T, step, scale, zero, zeros)
        product = self.add("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)
        return self.add("Add", self.add("Mul", product, sizes), bias, output=output)

    def _token_bytes(self, name: str) -> tuple[tuple[str, np.float32, np.uint8], str, np.ndarray]:
        """A tensor's rows as bytes with their step and zero, each row's size, and what its channels were divided by."""
        if name not in self.tokens:
            amplitude, low = self.ranges[name].amplitude, float(self.ranges[name].low.min())
            balance = channel_balance(amplitude, float(np.median(amplitude)))
            balanced = self.add("Mul", name, 1 / balance)
            if _GELU_LEAST < low < 0:  # it needs few steps below zero, which nearly doubles those above
                zero = _GELU_ZERO
                sizes = self.add("Max", self.add("ReduceMax", balanced, axes=[-1]), np.float32(-low * (255 / zero - 1)))
            else:
                zero = 128
                sizes = self.add("Add", self.add("ReduceMax", self.add("Abs", balanced), axes=[-1]), np.float32(1e-20))
            how = np.float32(1 / (255 - zero)), np.uint8(zero)
            self.tokens[name] = (
                (self.add("QuantizeLinear", self.add("Div", balanced, sizes), *how), *how),
                sizes,
                balance,
            )
        return self.tokens[name]
