"""Finding attention that a graph spells out, as fp8 attention must be for TensorRT, so that cuDNN can fuse it."""

from fewstep.backends.xla.reader import Model, Node

_FP8_ATTENTION = ("MatMul", "DequantizeLinear", "QuantizeLinear", "Softmax", "Mul", "MatMul")


def fuse_attention(model: Model) -> list[Node]:
    """Return the nodes with each fp8 attention as one. Its probabilities stay in 16 bits, inside the kernel."""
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
