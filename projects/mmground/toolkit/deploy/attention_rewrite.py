"""Cheaper masked attention in a traced graph."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from mmground.toolkit.deploy.graph_editing import RUNTIME_DOMAIN, Rewriter
from mmground.toolkit.deploy.tracing import Graph


def fuse_attention(graph: Graph) -> Graph:
    """Run attention as ONNX Runtime's tiled kernel whenever its mask hides nothing.

    The exporter's guard against a row with no visible key goes too: it reads the largest tensor twice more, and
    both models keep a key visible in every row.
    """
    rewriter = Rewriter(graph)
    for node in rewriter.old:
        if not (node.op_type == "MatMul" and _rewrite(rewriter, node)):
            rewriter.nodes.append(node)
    return rewriter.result()


def _rewrite(rewriter: Rewriter, node: onnx.NodeProto) -> bool:
    """Replace `node` if it ends MatMul(Softmax(MatMul(query, keys) + Where(is_visible, 0, -inf)), value)."""
    source = rewriter.source
    guard = source(node, 0, "Where")
    softmax = source(guard, 2, "Softmax") if source(guard, 0, "IsNaN") else source(node, 0, "Softmax")
    total = source(softmax, 0, "Add")
    product, mask = source(total, 0, "MatMul"), source(total, 1, "Where")
    if not (softmax and product and mask) or [a.i for a in softmax.attribute] != [-1]:
        return False
    if not np.array_equal(rewriter.constant(mask.input[1]), [0]):  # type: ignore[arg-type]
        return False
    (query, keys), value, add = product.input, node.input[1], rewriter.add
    least = add("ReduceMin", add("Cast", mask.input[0], to=TensorProto.INT32), keepdims=0)
    hides_nothing = add("Cast", least, to=TensorProto.BOOL)

    start = len(rewriter.nodes)
    add("MatMul", add("Softmax", add("Add", add("MatMul", query, keys), mask.output[0]), axis=-1), value)
    middle = len(rewriter.nodes)

    def heads_as_batch(name: str) -> str:
        return add("Reshape", name, add("Concat", np.array([-1]), add("Shape", name, start=-2), axis=0))

    flat_keys = add("Transpose", heads_as_batch(keys), perm=[0, 2, 1])
    inputs = heads_as_batch(query), flat_keys, heads_as_batch(value)
    attended = add("MultiHeadAttention", *inputs, num_heads=1, scale=1.0, domain=RUNTIME_DOMAIN)
    add("Reshape", attended, add("Concat", add("Shape", query, end=-1), np.array([-1]), axis=0))

    masked, tiled = _branch(rewriter.nodes[start:middle]), _branch(rewriter.nodes[middle:])
    del rewriter.nodes[start:]
    add("If", hides_nothing, output=node.output[0], then_branch=tiled, else_branch=masked)
    return True


def _branch(nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
    output = nodes[-1].output[0]
    return helper.make_graph(nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)])
