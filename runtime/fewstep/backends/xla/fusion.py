"""Patterns in a graph that have a faster form on a GPU."""

from fewstep.backends.xla.reader import Model, Node

_FP8_ATTENTION = ("MatMul", "DequantizeLinear", "QuantizeLinear", "Softmax", "Mul", "MatMul")


def gpu_nodes(model: Model) -> list[Node]:
    nodes = _fuse_attention(model)
    types = {node.output: node.op_type for node in nodes}
    plain_products = {
        node.output for node in nodes if node.op_type == "Gemm" and types.get(node.inputs[0]) != "DequantizeLinear"
    }

    def specialized(node: Node) -> str:
        if node.op_type == "Gelu" and node.inputs[0] in plain_products:
            return "GeluAfterGemm"
        if node.op_type == "Concat" and len(node.inputs) == 2 and node.attributes["axis"] == 1:
            return "ConcatPair"
        return node.op_type

    return [node._replace(op_type=specialized(node)) for node in nodes]


def _fuse_attention(model: Model) -> list[Node]:
    """fp8 attention is spelled out for TensorRT. Here it is one node, whose probabilities stay in 16 bits."""
    producers = {node.output: node for node in model.nodes}
    nodes = []
    for node in model.nodes:
        chain = [node]
        while len(chain) < len(_FP8_ATTENTION) and chain[-1].inputs[0] in producers:
            chain.append(producers[chain[-1].inputs[0]])
        if tuple(link.op_type for link in chain) == _FP8_ATTENTION and chain[4].inputs[1] in model.constants:
            (query, transposed_key), key = chain[5].inputs, f"{node.output}.key"
            scale = float(model.constants[chain[4].inputs[1]].item())
            nodes.append(Node("Transpose", (transposed_key,), key, {"perm": (0, 1, 3, 2)}))
            nodes.append(Node("Attention", (query, key, node.inputs[1]), node.output, {"scale": scale}))
        else:
            nodes.append(node)  # XLA drops the ones that nothing uses any more
    return nodes
