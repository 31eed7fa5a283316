"""A traced graph in int8, where that pays.

Convolutions take calibrated scales and stay in 8 bits from one to the next; `products` has the matrix products.
docs/performance.md compares this with the quantisers of ONNX Runtime and NNCF, which lose more accuracy.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from mmground.runtime.fast.calibration import Range, measure_ranges
from mmground.runtime.fast.products import Products, Scaling
from mmground.runtime.fast.rewriting import RUNTIME_DOMAIN, Rewriter, attributes
from mmground.runtime.fast.rounding import Bytes, channel_balance, round_convolution
from mmground.runtime.tracing import Graph, names_read

MIN_STAGE_WEIGHTS = 1_000_000  # in a smaller stage the conversions cost what the products gain
MIN_VISION_WEIGHTS = 50_000_000  # a smaller vision transformer has no precision to spare
MIN_MATRIX_WEIGHTS = 256 * 256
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
        if stage == "image" and sum(weight.size for weight in self.products.values()) < MIN_VISION_WEIGHTS:
            self.products = {}
        # A transformer head has as many tokens as an image, and does with one scale for a tensor.
        is_transformer_head = stage == "head" and not self.convolutions
        self.scaling: Scaling = "mixed" if stage == "image" else "tensor" if is_transformer_head else "token"
        self.ranges: dict[str, Range] = {}
        self.balances: dict[str, np.ndarray] = {}
        self.bytes: dict[str, Bytes] = {}
        self.only_bytes: set[str] = set()

    @property
    def pays(self) -> bool:
        return bool(self.convolutions or self.products)

    @property
    def mixes_rows(self) -> bool:
        """Whether the samples of a batch would share a scale, so that each must run by itself."""
        return bool(self.products) and self.scaling != "token"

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
        self.ranges = measure_ranges(self.graph, tensors, {} if self.scaling == "tensor" else widths, samples)
        products, logits = Products(self, self.ranges, self.scaling, self.limit < 127), self._attention_logits()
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
                    done.add(products.linear(node, self.products[output]))
                elif output in logits:
                    products.attention_logits(node)
                elif node.op_type == "Shape" and (norm := self.source(node, 0, "LayerNormalization")):
                    self.add("Shape", norm.input[0], output=output, **attributes(node))  # so the old norm can go
                else:
                    self.nodes.append(node)
        self._restore(sorted(self.outputs))
        return self.result()

    def _attention_logits(self) -> set[str]:
        """Those of a vision transformer in int8. Without VNNI the keys would have 7 bits, for a small gain."""
        softmaxes = (node for node in self.stage_nodes if node.op_type == "Softmax")
        nodes = filter(None, (self.source(node, 0, "MatMul") for node in softmaxes))
        gains = self.products and self.scaling == "mixed" and self.limit == 127
        return {node.output[0] for node in nodes if gains and self.producer.keys() >= set(node.input)} - {
            *self.products
        }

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
