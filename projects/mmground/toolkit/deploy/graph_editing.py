"""Reading a traced graph, and writing a changed one node by node."""

import itertools
import re
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from mmground.toolkit.deploy.tracing import Graph, names_read

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators
_VIEWS = ("Identity", "Transpose", "Slice", "Gather", "Unsqueeze", "Reshape", "Cast")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class GraphIndex:
    """Looks up the producers, readers and constant values of a graph's tensors."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.old = list(graph.model.graph.node)
        self.outputs = {output.name for output in graph.model.graph.output}
        self.producer = {name: node for node in self.old for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.old:
            for name in names_read(node):
                self.readers[name].append(node)

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a weight, or of a slice or transpose of one; None for what depends on the inputs."""
        node = self.producer.get(name)
        if node is None:
            return self.graph.weights.get(name)
        if node.op_type == "Constant":
            return numpy_helper.to_array(node.attribute[0].t)
        if node.op_type not in _VIEWS:
            return None
        values = {source: self.constant(source) for source in node.input}
        if any(value is None for value in values.values()):
            return None
        return ReferenceEvaluator(node).run(None, values)[0]  # type: ignore[index, return-value]

    def source(self, reader: onnx.NodeProto | None, position: int, op_type: str) -> onnx.NodeProto | None:
        """The node that gives an input of `reader`, if it is of that type."""
        found = reader and self.producer.get(reader.input[position])
        return found if found and found.op_type == op_type else None

    def only_reader(self, name: str, op_type: str) -> onnx.NodeProto | None:
        """The node that reads a tensor, if there is no other and it is of that type."""
        readers = self.readers[name]
        is_only = len(readers) == 1 and readers[0].op_type == op_type and name not in self.outputs
        return readers[0] if is_only else None


class Rewriter(GraphIndex):
    """Collects the nodes and weights of the graph's successor."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.nodes: list[onnx.NodeProto] = []
        self.weights = dict(graph.weights)
        taken = map(int, re.findall(r"#(\d+)", " ".join((*self.producer, *self.weights))))
        self._numbers = itertools.count(max(taken, default=0) + 1)  # after those of an earlier rewrite

    def add(self, op_type: str, *inputs: Any, output: str | None = None, **options: Any) -> str:
        """Append a node and return its output. An input is a tensor's name, or an array that becomes a weight."""
        output = output or self._new_name(op_type)
        names = [value if isinstance(value, str) else self._weight(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, [output], **options))
        return output

    def result(self) -> Graph:
        model = onnx.ModelProto()
        model.CopyFrom(self.graph.model)
        del model.graph.node[:], model.graph.value_info[:]
        model.graph.node.extend(self.nodes)
        if all(opset.domain != RUNTIME_DOMAIN for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        return Graph(model, self.weights, self.graph.left_out)

    def _weight(self, value: Any) -> str:
        name = self._new_name("weight")
        self.weights[name] = np.asarray(value)
        return name

    def _new_name(self, kind: str) -> str:
        return f"{kind}#{next(self._numbers)}"
