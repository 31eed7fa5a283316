"""Matrix products in int8. Each scales its input as it runs, so that no unusual sample is clipped.

The libraries' quantisers lose more of a vision transformer's accuracy, or need VNNI: see docs/performance.md.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from mmground.runtime.fast.calibration import Range
from mmground.runtime.fast.rewriting import RUNTIME_DOMAIN, Rewriter, attributes
from mmground.runtime.fast.rounding import channel_balance, round_matrix
from mmground.runtime.tracing import Graph

Scaling = Literal["token", "tensor", "mixed"]  # the last: a tensor after a layer norm, and else a token
_GELU_LEAST, _GELU_ZERO = -0.18, 32
_NORM_SHARE = 0.7  # of the channels' spread that moves into the weights, where a whole tensor has one scale


@dataclass
class Rounded:
    """A tensor whose channel c stands for (bytes - zero) * step * size of the row * balance[c] + centre[c]."""

    name: str
    step: Any
    zero: Any
    sizes: str | None
    balance: np.ndarray
    centre: np.ndarray | float = 0


class Products(Rewriter):
    """`ranges` has those of the products' inputs, unless the `scaling` is by tensor."""

    def __init__(self, graph: Graph, ranges: Mapping[str, Range], scaling: Scaling, saturates: bool) -> None:
        super().__init__(graph)
        self.ranges, self.scaling, self.saturates = ranges, scaling, saturates
        self.rounded: dict[str, Rounded] = {}

    def rewritten(self, weights: Mapping[str, np.ndarray], logits: Collection[str]) -> Graph:
        """The graph with the products of those weights, and those of attention, in int8. Both go by their outputs."""
        done: set[str] = set()
        for node in self.old:
            if (output := node.output[0]) in weights:
                done.add(self._linear(node, weights[output]))
            elif output in logits:
                self._attention_logits(node)
            elif node.op_type == "Shape" and (norm := self.source(node, 0, "LayerNormalization")):
                self.add("Shape", norm.input[0], output=output, **attributes(node))  # so that the old norm can go
            elif output not in done:
                self.nodes.append(node)
        return self.result()

    def _linear(self, node: onnx.NodeProto, weight: np.ndarray) -> str:
        """Write a product with a weight, and with the bias that follows it. Return the output."""
        source, output, bias = node.input[0], node.output[0], np.zeros(weight.shape[1], np.float32)
        if total := self.only_reader(output, "Add"):
            other = self.constant(total.input[total.input[0] == output])
            if other is not None and other.shape == bias.shape:
                bias, output = other, total.output[0]
        if self.scaling == "tensor":
            whole, scale = round_matrix(weight.T, self.saturates)
            inputs: tuple[object, ...] = (source, whole.T, scale, "", bias)
            return self.add("DynamicQuantizeMatMul", *inputs, output=output, domain=RUNTIME_DOMAIN)
        if source not in self.rounded:
            self.rounded[source] = (self.scaling == "mixed" and self._normed(source)) or self._by_token(source)
        values, mean = self.rounded[source], self.ranges[source].mean
        whole, scale = round_matrix(weight.T * values.balance, self.saturates)
        bias = bias + weight.T @ mean - (whole * scale[:, None] / values.balance) @ (mean - values.centre)
        inputs = (values.name, whole.T, values.step, scale, values.zero, np.zeros_like(scale, np.int8))
        if values.sizes is None:
            return self.add("MatMulIntegerToFloat", *inputs, bias, output=output, domain=RUNTIME_DOMAIN)
        product = self.add("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)
        return self.add("Add", self.add("Mul", product, values.sizes), bias, output=output)

    def _normed(self, name: str) -> Rounded | None:
        """A layer norm's rows are alike in size, and its own weights can centre and balance the channels."""
        norm, limits = self.producer.get(name), self.ranges[name]
        if norm is None or norm.op_type != "LayerNormalization":
            return None
        weights: list[Any] = [self.constant(each) for each in norm.input[1:]]
        if len(weights) != 2 or any(each is None for each in weights):
            return None
        centre, amplitude = (limits.high + limits.low) / 2, (limits.high - limits.low) / 2
        balance = channel_balance(amplitude, float(np.median(amplitude)), _NORM_SHARE)
        changed = weights[0] / balance, (weights[1] - centre) / balance
        normed = self.add("LayerNormalization", norm.input[0], *changed, **attributes(norm))
        return Rounded(*self._by_tensor(normed), None, balance, centre)

    def _by_tensor(self, name: str) -> tuple[str, str, str]:
        rounded = self.add("DynamicQuantizeLinear", name)
        self.nodes[-1].output.extend([f"step:{rounded}", f"zero:{rounded}"])
        return rounded, f"step:{rounded}", f"zero:{rounded}"

    def _by_token(self, name: str) -> Rounded:
        add, amplitude, low = self.add, self.ranges[name].amplitude, float(self.ranges[name].low.min())
        balance = channel_balance(amplitude, float(np.median(amplitude)))
        balanced = add("Mul", name, 1 / balance)
        if _GELU_LEAST < low < 0:  # it needs few steps below zero, which nearly doubles those above
            zero = _GELU_ZERO
            sizes = add("Max", add("ReduceMax", balanced, axes=[-1]), np.float32(-low * (255 / zero - 1)))
        else:
            zero = 128
            sizes = add("Add", add("ReduceMax", add("Abs", balanced), axes=[-1]), np.float32(1e-20))
        step = np.float32(1 / (255 - zero))
        steps = add("Reshape", add("Mul", sizes, step), np.array([-1]))
        zeros = add("Expand", np.uint8(zero), add("Shape", steps))
        rows = add("QuantizeLinear", add("Reshape", balanced, np.array([-1, len(balance)])), steps, zeros, axis=0)
        return Rounded(add("Reshape", rows, add("Shape", name)), step, np.uint8(zero), sizes, balance)

    def _attention_logits(self, node: onnx.NodeProto) -> None:
        """Write the product of queries and keys. That with the values stays in fp32: small weights would round to 0."""
        (queries, step, zero), (keys, key_step, _) = self._operand(node.input[0]), self._operand(node.input[1], True)
        inputs = (queries, keys, step, key_step, zero)
        self.add("MatMulIntegerToFloat", *inputs, output=node.output[0], domain=RUNTIME_DOMAIN)

    def _operand(self, name: str, is_signed: bool = False) -> tuple[str, str, str]:
        """It is rounded before the exporter's scaling and transposing, which are then cheap."""
        add, source, node = self.add, self.source, self.producer[name]
        if node.op_type == "Transpose":
            rounded, step, zero = self._operand(node.input[0], is_signed)
            return add("Transpose", rounded, **attributes(node)), step, zero
        if node.op_type == "Mul" and source(source(node, 1, "Cast") or node, -1, "Sqrt"):
            rounded, step, zero = self._operand(node.input[0], is_signed)
            return rounded, add("Mul", step, node.input[1]), zero
        if not is_signed:
            return self._by_tensor(name)
        ends = add("ReduceMax", name, keepdims=0), add("Neg", add("ReduceMin", name, keepdims=0))
        step = add("Div", add("Max", *ends, np.float32(1e-20)), np.float32(127))
        return add("QuantizeLinear", name, step, np.int8(0)), step, ""
