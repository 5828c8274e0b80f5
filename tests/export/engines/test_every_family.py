"""Every graph of every model in every precision, built by TensorRT-RTX for sm89. In fp16 it is for a range."""

import onnx_ir as ir
import pytest
import xxhash

pytest.importorskip("tensorrt_rtx")

from benchmarks.models.shapes import MODELS
from fewstep.backends import gpus
from fewstep.bundle import Bundle
from fewstep.manifest.engines import SizeRange
from fewstep.request.canvas import side_range
from fewstep_export.engines.compiler import compile_graph
from fewstep_export.engines.kernels import count_kernels
from fewstep_export.engines.profiles import shapes_for
from fewstep_export.engines.targets import choose_toolchain
from fewstep_export.graph import DTYPES
from tests.marks import slow


def kind_of(graph):
    """Models share most of their networks. Of graphs with the same operators on the same types, one is built."""
    forms = {(n.op_type, *(str(x and x.dtype) for x in (*n.inputs, *n.outputs)), *sorted(n.attributes)) for n in graph}
    return xxhash.xxh64_hexdigest(repr(sorted(forms)).encode())


@pytest.mark.parametrize("precision", [name if name == "fp16" else slow(name) for name in DTYPES])
@pytest.mark.parametrize("model", MODELS)
def test_every_graph_builds_in_its_precision_with_attention_fused(models, monkeypatch, model, precision):
    monkeypatch.setattr(gpus, "find_gpus", tuple)
    bundle = Bundle(models.bundle(f"tiny:{model}", precision))
    size = bundle.manifest.defaults.width, bundle.manifest.defaults.height
    if precision == "fp16":
        size = SizeRange((side_range(bundle.manifest, "width")[0],) * 2, size)
    for name, graph in bundle.graphs().items():
        if (model, name) == ("flux2-klein", "qwen3"):
            continue  # even a tiny one has 27 layers, which take long to build, and Z-Image's has the same
        nodes = ir.load(bundle.graph_path(graph)).graph

        def build(path, name=name, graph=graph, nodes=nodes):
            profiles = shapes_for(bundle.manifest, name, graph, [size], 1).profiles
            kernels = count_kernels(compile_graph(choose_toolchain("sm89", {precision}), bundle, graph, profiles, path))
            attentions = sum(node.op_type == "Attention" for node in nodes)
            assert not graph.weights or kernels.products.keys() <= {precision}, name
            if name == "denoiser" and attentions:
                assert kernels.attention == {precision: attentions}

        models.once(f"engine-{kind_of(nodes)}", build)
