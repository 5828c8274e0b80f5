"""The rewritten graphs: that they compute the same thing, and that each runtime gives them 8-bit kernels."""

import shutil
from collections import Counter

import msgspec
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fewstep
from fewstep.bundle import Bundle
from fewstep.metrics import psnr
from fewstep_calibration.quantize import calibrate, products
from fewstep_calibration.quantize.attention import attention_nodes
from fewstep_calibration.quantize.candidates import save_graphs
from fewstep_calibration.quantize.folding import Folding
from fewstep_calibration.quantize.formats import INT8
from fewstep_calibration.quantize.graphs import Recipe, modulation_layers, switchable_graphs, with_8_bit_weights
from fewstep_calibration.quantize.network import Network
from fewstep_calibration.quantize.probes import Probe, activations_of, at_risk
from fewstep_calibration.quantize.schemes import Scheme
from fewstep_calibration.runner import Runner
from fewstep_export.export import export
from fewstep_export.graph import DTYPES
from tests.graphs import run_graph
from tests.marks import slow
from tests.variants import QUICK, calibrated, picture


def nodes_of(bundle, graph):
    return onnx.load(bundle.graph_path(graph), load_external_data=False).graph.node


@pytest.mark.parametrize("model", ["sd35-medium", "sd15", "flux-schnell"])
def test_smoothing_and_centring_change_nothing_but_the_rounding(models, tmp_path, monkeypatch, model):
    """With wild schemes, and every rounding taken out, the picture is the exported one."""
    root, random = shutil.copytree(models.bundle(f"tiny:{model}"), tmp_path / "bundle"), np.random.default_rng(0)

    def wild(network, site, *_):
        mean, smoothing = random.standard_normal((2, site.channels), np.float32)
        return Scheme(mean, site.linear, np.exp(smoothing), None if site.linear and random.random() < 0.5 else 1.0)

    class Exact(type(INT8)):
        def round(self, scaled):
            return scaled

    exact, op = Exact(np.dtype(np.float32), 1.0, 1.0), products.Value.op

    def without_rounding(self, op_type, *others, **attributes):
        if op_type == "DequantizeLinear":
            rank = len(self.ir.shape)
            return self * others[0].reshape(-1, *[1] * (rank - 1))
        return op(self, op_type, *others, **attributes)

    monkeypatch.setattr("fewstep_calibration.quantize.calibration.choose_scheme", wild)
    monkeypatch.setattr("fewstep_calibration.quantize.calibration.FORMATS", {"int8": exact})
    monkeypatch.setattr("fewstep_calibration.quantize.graphs.INT8", exact)
    monkeypatch.setattr(products, "through_8_bits", lambda x, *_: x)
    monkeypatch.setattr(products.Value, "op", without_rounding)
    assert calibrate(root, "int8", pictures=1, settings=QUICK, min_psnr=None, device="cpu").share > 0.9
    assert psnr(picture(root, "int8"), picture(root)) > 60


@pytest.mark.parametrize(("model", "folded"), [("sd35-medium", ".ff.net.0.proj"), ("sd15", ".attn1.to_q")])
def test_transforms_fold_into_modulations_and_norms(models, model, folded):
    bundle = Bundle(models.bundle(f"tiny:{model}"))
    folding, outcomes = Folding(Network(bundle, "conditioning")), {}
    for site in Network(bundle, "denoiser").sites:
        ones = np.ones(site.channels, np.float32)
        outcomes[site.name] = folding.fold(site, Scheme(ones, site.linear, 2 * ones, None))
    assert {done for name, done in outcomes.items() if name.endswith(folded)} == {True}
    assert {done for name, done in outcomes.items() if name.endswith(".ff.net.2")} == {False}


def test_a_run_time_lora_acts_on_a_variant_as_on_the_exported_graphs(models, tmp_path):
    from tests.loras import write_with_diffusers

    write_with_diffusers(models.checkpoint("tiny"), tmp_path / "lora")
    root = export(models.checkpoint("tiny"), tmp_path / "bundle", precision="fp32", lora_rank=4).root
    assert calibrate(root, "int8", pictures=1, settings=QUICK, min_psnr=None, activations="per-token").share > 0.9
    made = {}
    for precision in ("fp32", "int8"):
        with fewstep.load(root, precision=precision, device="cpu", loras={"a": tmp_path / "lora"}) as pipeline:
            made[precision] = pipeline.generate("a fox", seed=0, loras={"a": 1.0}, **QUICK).images[0]
    assert psnr(made["int8"], made["fp32"]) > max(35, psnr(picture(root), made["fp32"]) + 10)


def test_only_the_modulations_of_the_conditioning_graph_lose_bits(models):
    names = {layer.name for layer in modulation_layers(Network(Bundle(models.bundle("tiny")), "conditioning"))}
    blocks = {f"transformer_blocks.{at}.{norm}.linear" for at in range(3) for norm in ("norm1", "norm1_context")}
    assert names == blocks | {"norm_out.linear"}


def optimized_int8(bundle, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    ort.InferenceSession(bundle.graph_path(bundle.graphs("int8")["denoiser"]), options)
    return onnx.load(folder / "optimized.onnx", load_external_data=False).graph


def test_convolutions_get_int8_kernels_in_onnx_runtime_and_tensorrt(models, tmp_path):
    root = shutil.copytree(models.bundle("tiny:sd15", "fp16"), tmp_path / "bundle")
    calibrate(root, "int8", pictures=2, settings=QUICK, min_psnr=None, device="cpu")
    bundle = Bundle(root)
    sites = [site for site in Network(bundle, "denoiser").sites if site.eligible]
    count = sum(len(site.layers) for site in sites if not site.linear)
    assert sum(node.op_type == "QLinearConv" for node in optimized_int8(bundle, tmp_path).node) == count > 10
    # XLA computes what the graph says, in floats, so it shows that the fused kernels do too.
    made = [picture(root, "int8", backend) for backend in ("onnxruntime", "xla")]
    assert psnr(made[0], picture(root)) == pytest.approx(psnr(made[1], picture(root)), abs=3)
    kernels = build_for_sm89(bundle, "denoiser", bundle.graphs("int8")["denoiser"], tmp_path / "engine")
    assert sum(kernel.is_product and kernel.precision == "int8" for kernel in kernels) >= len(sites)


@pytest.mark.parametrize("exported", ["fp32", "fp16"])
def test_onnx_runtime_gives_every_layer_its_fast_int8_kernel(models, tmp_path, exported):
    bundle = Bundle(calibrated(models, exported))
    graph, optimized = bundle.graphs("int8")["denoiser"], optimized_int8(bundle, tmp_path)
    types = {tensor.name: tensor.data_type for tensor in optimized.initializer}
    kernels = Counter(types[node.input[2]] for node in optimized.node if node.op_type == "QGemm")
    assert kernels == {onnx.TensorProto.UINT8: sum(node.op_type == "Gemm" for node in nodes_of(bundle, graph)) - 1}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_variants_are_valid_onnx_and_run_on_xla(models, precision):
    bundle = Bundle(calibrated(models, "fp16"))
    for graph in bundle.manifest.variants[precision].graphs.values():
        onnx.checker.check_model(bundle.graph_path(graph), full_check=True)
    assert psnr(picture(bundle.root, precision, backend="xla"), picture(bundle.root)) > 33


def build_for_sm89(bundle, name, graph, path):
    pytest.importorskip("tensorrt_rtx")
    from fewstep_export.engines import compiler, kernels, profiles, targets

    shapes = profiles.shapes_for(bundle.manifest, name, graph, [(128, 128)], 1).profiles
    log = compiler.compile_graph(targets.choose_toolchain("sm89", set()), bundle, graph, shapes, path)
    return list(kernels.list_kernels(log))


@pytest.mark.parametrize(
    ("precision", "options", "device"),
    [
        slow("int8", {"activations": "per-token"}, "cpu"),
        ("int8", {"activations": "per-token"}, "cuda"),
        ("int8", {"activations": "static"}, "cuda"),
        ("fp8", {}, "cuda"),
        ("fp8", {"attention": True}, "cuda"),
    ],
    ids=str,
)
def test_tensorrt_gives_every_layer_an_8_bit_kernel(models, tmp_path, monkeypatch, precision, options, device):
    root = shutil.copytree(calibrated(models, "fp16"), tmp_path / "bundle")
    # The statistics are saved, so the device only decides the type of the scales.
    monkeypatch.setattr("fewstep_calibration.quantize.calibration.resolve_device", lambda *_: device)
    found = calibrate(root, precision, pictures=2, settings=QUICK, min_psnr=None, **options)
    bundle = Bundle(root)
    kernels = build_for_sm89(bundle, "denoiser", bundle.graphs(precision)["denoiser"], tmp_path / "engine")
    products = Counter(kernel.precision for kernel in kernels if kernel.is_product)
    # One kernel makes all of a site's outputs.
    sites = [layer for layer in found.layers if layer.share]
    assert products == {precision: sum(bool(site.scheme) for site in sites), "fp16": 2}
    attention = Counter(kernel.precision for kernel in kernels if kernel.is_attention)
    assert attention == {"fp8" if "attention" in options else "fp16": len(attention_nodes(Network(bundle, "denoiser")))}


def test_tensorrt_builds_the_graphs_that_calibration_runs(models, tmp_path):
    bundle = Bundle(shutil.copytree(models.bundle("tiny", "fp16"), tmp_path / "bundle"))
    denoiser, conditioning = Network(bundle, "denoiser"), Network(bundle, "conditioning")
    schemes = {site: Scheme(np.ones(site.channels, "f"), True, None, None) for site in denoiser.sites[1:3]}
    switchable, _ = switchable_graphs(denoiser, conditioning, Recipe(INT8, schemes, {}, {}, fp32_scales=False))
    probe = Probe(denoiser, activations_of(denoiser)[:3], at_risk(denoiser, DTYPES["fp16"])[:3]).save(
        bundle.root, bundle.root
    )
    assert build_for_sm89(bundle, "denoiser", probe, tmp_path / "engine")
    graph = save_graphs(Runner(bundle, "auto", "cpu", False, False), [switchable], bundle.root)["denoiser"]
    assert "int8" in {kernel.precision for kernel in build_for_sm89(bundle, "denoiser", graph, tmp_path / "engine")}


@pytest.mark.hub
@pytest.mark.slow
def test_8_bit_t5_keeps_every_tokens_direction(models, tmp_path):
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    from fewstep_calibration.prompts import read_prompts
    from fewstep_export.configs import parse_config
    from fewstep_export.networks.t5 import T5Config, t5
    from fewstep_export.saving import save_graph
    from fewstep_export.weights import Weights

    name, bundle = "google/flan-t5-base", Bundle(shutil.copytree(models.bundle("tiny"), tmp_path / "bundle"))
    encoder = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.float32)
    prompts, tokenizer = ["", *read_prompts()[::9]], transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompts, padding="max_length", truncation=True, max_length=77, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = encoder(ids)[0].numpy()
    weights = Weights(name, [hf_hub_download(name, "model.safetensors")])
    builder = t5("t5", parse_config(name, encoder.config.to_dict(), T5Config), weights, DTYPES["fp16"])
    exported = save_graph(builder.model(), builder.ranges, bundle.root, bundle.root / "fp16" / "t5.onnx")
    bundle.manifest = msgspec.structs.replace(bundle.manifest, graphs=bundle.manifest.graphs | {"t5": exported})
    network = Network(bundle, "t5")
    runner = Runner(bundle, "auto", "cpu", False, False)
    graph = save_graphs(runner, [with_8_bit_weights(network, network.layers)], bundle.root)["t5"]
    hidden = run_graph(bundle, graph, {"ids": ids})["hidden"].astype(np.float32)
    cosines = (hidden * expected).sum(-1) / np.linalg.norm(hidden, axis=-1) / np.linalg.norm(expected, axis=-1)
    print(f"cosine: mean {cosines.mean():.5f}, worst {cosines.min():.5f}; size {graph.size / exported.size:.0%}")
    shutil.rmtree(bundle.root)
    assert cosines.min() >= 0.99
