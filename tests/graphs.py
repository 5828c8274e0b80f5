"""Running one graph of a bundle by itself."""

import msgspec
import numpy as np
import onnx_ir as ir

from fewstep.backends import open_backend
from fewstep.bundle import describe_file
from fewstep.manifest import TensorSpec

# The decoder's result before it is rounded to pixels.
IMAGE = "decoder.conv_out"


def run_graph(bundle, graph, inputs, backend_name="onnxruntime"):
    backend = open_backend(backend_name, "cpu", bundle, bundle.manifest.precision)
    if "pixels" in graph.outputs:
        graph = _with_image(bundle, graph)
    feeds = {name: backend.upload(np.asarray(value).astype(graph.inputs[name].dtype)) for name, value in inputs.items()}
    return {name: backend.download(tensor) for name, tensor in backend.load(graph).run(feeds).items()}


def _with_image(bundle, graph):
    path = bundle.graph_path(graph)
    model = ir.load(path)
    model.graph.outputs.append(ir.convenience.create_value_mapping(model.graph)[IMAGE])
    tapped = path.with_name(f"tapped-{id(model)}.onnx")
    ir.save(model, tapped)
    outputs = graph.outputs | {IMAGE: TensorSpec("float32", ())}
    return msgspec.structs.replace(graph, model=describe_file(bundle.root, tapped), outputs=outputs)
