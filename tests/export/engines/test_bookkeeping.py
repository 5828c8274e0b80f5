"""Which engines are built, kept, checked and packed, with test doubles for TensorRT and CUDA."""

import io
import json
import shutil
import sys

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

pytest.importorskip("polygraphy")

import fewstep
from fewstep.backends import gpus, open_backend
from fewstep.backends.tensorrt.library import Library
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BackendError, BundleError, FewstepError, RequestError, how_to_install
from fewstep.manifest.engines import format_sizes
from fewstep.manifest.variants import Variant
from fewstep_cli.main import main
from fewstep_export.engines.build import build, with_engines
from fewstep_export.engines.kernels import count_kernels
from fewstep_export.engines.pack import pack
from fewstep_export.engines.profiles import shapes_for
from tests.doubles import machine

driver, trt = machine.driver, machine.trt
on_rtx = pytest.mark.parametrize("trt", ["tensorrt_rtx"], indirect=True)

QUICK = {"width": 32, "height": 32, "num_inference_steps": 2, "max_sequence_length": 8, "seed": 1}


@pytest.fixture
def shown(monkeypatch):
    """What the builder's progress bar draws, with no delay."""
    text = io.StringIO()

    def eager_bar(description, total, *, show, unit):
        return tqdm(total=total, disable=not show, file=text, mininterval=0, ncols=200)

    monkeypatch.setattr("fewstep_export.engines.build.progress_bar", eager_bar)
    return text


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def quick_build(root, **options):
    return build(root, **{"sizes": [(32, 32)], "check": False} | options)


def altered_denoiser(bundle, label):
    """The same network under another digest."""
    graph = bundle.manifest.graphs["denoiser"]
    path = (bundle.root / graph.model.path).with_name(f"{label}.onnx")
    path.write_bytes(bundle.path(graph.model).read_bytes().replace(b"fewstep", label.encode().ljust(7), 1))
    return msgspec.structs.replace(graph, model=describe_file(bundle.root, path))


def add_variant(root, precision, label="first"):
    bundle = Bundle(root)
    graph = altered_denoiser(bundle, label)
    (layers := bundle.root / f"{label}-layers.json").write_text("{}")
    variant = Variant({"denoiser": graph}, {}, share=1.0, score=None, layers=describe_file(bundle.root, layers))
    bundle.update(lambda manifest: msgspec.structs.replace(manifest, variants={precision: variant}))


def engine_files(root):
    return sorted(root.rglob("*.engine"))


@given(st.integers(1, 16), st.lists(st.tuples(st.integers(1, 256), st.integers(1, 256)), min_size=1, max_size=3))
def test_profiles_are_narrow_and_agree_with_themselves(models, batch, cells):
    manifest = Bundle(models.bundle("tiny")).manifest
    sizes = [(width * manifest.latent.scale, height * manifest.latent.scale) for width, height in cells]
    shapes = {name: shapes_for(manifest, name, graph, sizes, batch) for name, graph in manifest.graphs.items()}
    assert all(1 <= s.low <= s.usual <= s.high for each in shapes.values() for p in each.profiles for s in p.values())
    for step, denoiser, (width, height) in zip(
        shapes["step"].profiles, shapes["denoiser"].profiles, cells, strict=True
    ):
        assert (step["latent_width"], step["latent_height"]) == ((width,) * 3, (height,) * 3)
        assert list(step["stacked_rows"]) == [a * b for a, b in zip(step["terms"], step["batch"], strict=True)]
        assert denoiser["rows"].high == 2 * step["batch"].high <= 2 * batch
    assert shapes["t5"] == shapes_for(manifest, "t5", manifest.graphs["t5"], [(16, 16)], 1)


def test_kernels_are_read_in_tensorrt_10s_spelling():
    def line(name, kind, datatype):
        tensor = f"[ {{ Name: x, Dimensions: [1,8], Format/Datatype: {datatype} }}]"
        return f"Name: {name}, LayerType: {kind}, Inputs: {tensor}, Outputs: {tensor}, TacticName: t, StreamId: 0"

    lines = [
        line("ff/MatMul_myl0_1", "gemm", "Int8"),
        line("conv_in", "CaskConvolution", "Channel major FP16 format where channel % 8 == 0"),
        line("_gemm_mha_v2_myl0_2", "kgen", "FP8"),
        line("__myl_AddCast_myl0_3", "kgen", "Half"),
        line("__mye1_myl0_4", "wait", "Half"),
    ]
    assert msgspec.structs.astuple(count_kernels(lines)) == (4, {"int8": 1, "fp16": 1}, {"fp8": 1})


def test_sizes_add_up_until_they_are_replaced(trt, bundle_copy):
    first = quick_build(bundle_copy, batch=2)
    second = quick_build(bundle_copy, sizes=[(48, 32)])
    assert (format_sizes(second.engines["denoiser"].sizes), second.engines["denoiser"].batch) == ("32x32, 48x32", 2)
    assert second.seconds.keys() == {name for name, engine in first.engines.items() if engine.sizes}
    assert not quick_build(bundle_copy, sizes=[]).seconds
    third = quick_build(bundle_copy, sizes=[(48, 32)], replace=True)
    assert (format_sizes(third.engines["denoiser"].sizes), third.engines["denoiser"].batch) == ("48x32", 1)
    assert len(engine_files(bundle_copy)) == len(first.engines)


def test_precisions_share_engines_and_a_stale_one_is_never_used(trt, bundle_copy):
    count = len(quick_build(bundle_copy).engines)
    add_variant(bundle_copy, "int8")
    assert list(quick_build(bundle_copy, precision="int8").seconds) == ["denoiser"]
    add_variant(bundle_copy, "int8", "second")
    with pytest.raises(BackendError, match=r"no current int8 engine for denoiser.*--precision int8"):
        fewstep.load(bundle_copy, backend="tensorrt", precision="int8")
    assert list(quick_build(bundle_copy, precision="int8").seconds) == ["denoiser"]
    assert len(engine_files(bundle_copy)) == count + 1


def test_other_weights_under_the_same_graph_need_another_engine(trt, bundle_copy):
    quick_build(bundle_copy)
    bundle = Bundle(bundle_copy)
    graph = bundle.manifest.graphs["denoiser"]
    bundle.path(graph.weights).write_bytes(bytes(graph.weights.size))
    changed = msgspec.structs.replace(graph, weights=describe_file(bundle.root, bundle.root / graph.weights.path))
    bundle.update(lambda manifest: msgspec.structs.replace(manifest, graphs=manifest.graphs | {"denoiser": changed}))
    assert list(quick_build(bundle_copy).seconds) == ["denoiser"]


def test_a_precision_serves_only_what_its_own_engines_cover(trt, bundle_copy):
    quick_build(bundle_copy)
    add_variant(bundle_copy, "int8")
    quick_build(bundle_copy, precision="int8", sizes=[(48, 32)], batch=2)
    with fewstep.load(bundle_copy, backend="tensorrt") as pipeline:
        assert len(pipeline.generate(["a", "b"], **QUICK).images) == 2
        with pytest.raises(RequestError, match="are for 32x32, not 48x32"):
            pipeline.prepare("a", **QUICK | {"width": 48})


def test_a_new_version_or_a_damaged_file_is_built_again(trt, bundle_copy):
    first = quick_build(bundle_copy)
    (bundle_copy / first.engines["step"].file.path).write_bytes(b"")
    assert list(quick_build(bundle_copy).seconds) == ["step"]
    trt.__version__ = "11.5.0"
    upgraded = quick_build(bundle_copy, sizes=[])
    assert (upgraded.seconds.keys(), format_sizes(upgraded.engines["step"].sizes)) == (first.engines.keys(), "32x32")
    assert len(engine_files(bundle_copy)) == 2 * len(first.engines)
    assert not quick_build(bundle_copy, replace=True).seconds
    assert len(engine_files(bundle_copy)) == len(first.engines)


@on_rtx
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "fp8", "--gpu", "sm86"], "fp8 needs sm89 or newer, and the GPU is sm86"),
        (["--precision", "int8"], "fewstep calibrate"),
        (["--gpu", "rtx4090"], "compute capability"),
        (["--size", "33x32"], "multiple of"),
        (["--size", "99999999x32"], "width is 99999999"),
        (["--batch", "0"], "batch is 0"),
        (["--batch", "17"], "from 1 to 16"),
        ([f"--size={16 * w}x{16 * h}" for w in range(1, 6) for h in range(1, 5)], "20 sizes"),
    ],
)
def test_a_bad_request_is_refused_at_the_start(trt, bundle_copy, arguments, message):
    add_variant(bundle_copy, "fp8")
    result = run("build", bundle_copy, *arguments)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr
    assert not engine_files(bundle_copy)


def test_tensorrt_10_14_runs_its_engines_and_builds_no_more(trt, bundle_copy):
    trt.__version__ = "10.14.1.48"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Library, "require_parser", lambda _: None)
        quick_build(bundle_copy)
    with fewstep.load(bundle_copy, backend="tensorrt") as pipeline:
        assert pipeline.generate("a", **QUICK).images
    with pytest.raises(BackendError, match=r"10\.14\.1\.48 cannot read these graphs: upgrade it to 10\.15"):
        quick_build(bundle_copy, sizes=[(48, 32)])
    found = json.loads(run("doctor", "--json").stdout)
    assert (found["backends"]["cuda"]["tensorrt"]["works"], found["build"]["works"]) == (True, False)


def test_an_ignored_precision_and_unfused_attention_are_reported(trt, bundle_copy):
    add_variant(bundle_copy, "int8")
    warnings = run("build", bundle_copy, "--precision", "int8", "--no-check").stderr  # the double lists no kernels
    assert "none of the denoiser's products runs in int8" in warnings
    assert "attention is not fused" in warnings


def test_a_build_shows_its_progress(trt, bundle_copy, shown):
    run("build", bundle_copy, "--no-check")
    assert "denoiser: standing in" in shown.getvalue()
    assert "100%" in shown.getvalue()


def test_on_a_gpu_each_engine_is_compared_with_its_graph(trt, bundle_copy):
    report = quick_build(bundle_copy, check=True)
    assert report.errors.keys() == report.engines.keys()
    assert max(report.errors.values()) < 1e-3


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_engine_is_named_and_deleted(trt, bundle_copy, factor):
    trt.distort = lambda model, outputs: [x * factor for x in outputs] if "denoiser" in model else outputs
    with pytest.raises(BackendError, match=r"The engines of denoiser \(by \S+\) differ"):
        quick_build(bundle_copy, check=True)
    assert list(quick_build(bundle_copy).seconds) == ["denoiser"]


def test_graphs_outside_the_manifest_get_engines_for_a_while(trt, bundle_copy, shown):
    quick_build(bundle_copy)
    bundle, before = Bundle(bundle_copy), engine_files(bundle_copy)
    graphs = bundle.graphs() | {"denoiser": altered_denoiser(bundle, "probe")}
    with bundle.new_folder("probe") as folder:
        view = with_engines(bundle, graphs, folder, size=(32, 32), batch=1, progress=True)
        assert "denoiser: standing in" in shown.getvalue()
        assert len(engine_files(folder)) == 1
        backend = open_backend("tensorrt", "cuda", view.files())
        backend.load(graphs["denoiser"])
        backend.close()
    assert engine_files(bundle_copy) == before


@on_rtx
def test_a_packed_bundle_has_one_precision_for_one_gpu_and_no_graphs(trt, bundle_copy, tmp_path):
    add_variant(bundle_copy, "int8")
    for precision, gpu in [("fp32", "sm89"), ("int8", "sm89"), ("int8", "sm86")]:
        count = len(quick_build(bundle_copy, precision=precision, gpu=gpu).engines)
    out = tmp_path / "packed"
    assert "sm86, sm89. Name one with --gpu" in run("pack", bundle_copy, out, "--precision", "int8").stderr
    advice = run("pack", bundle_copy, out, "--gpu", "sm86").stderr
    assert f"`fewstep build {bundle_copy} --precision fp32 --gpu sm86`, or give --precision int8" in advice
    assert "int8" in run("pack", bundle_copy, out, "--precision", "int8", "--gpu", "sm89").stdout
    assert {path.suffix for path in out.rglob("*") if path.is_file()} == {".engine", ".json"}
    assert len(engine_files(out)) == count
    with fewstep.load(out) as packed, fewstep.load(bundle_copy, precision="int8") as whole:
        assert (packed.precision, packed.executor.backend.name) == ("int8", "tensorrt")
        assert packed.generate("a", **QUICK).images[0].tobytes() == whole.generate("a", **QUICK).images[0].tobytes()
    assert "sm89" in run("inspect", out).stdout
    Bundle(out).path(Bundle(out).manifest.variants["int8"].layers).unlink()  # as 0.2.0 packed it
    assert pack(out, tmp_path / "again").precisions == ["int8"]


@pytest.mark.parametrize("sizes", [(32, 32), ["32x32"], [((32, 32), (64, 64))]])
def test_sizes_of_another_form_are_refused(models, sizes):
    with pytest.raises(RequestError, match=r"^sizes is .*SizeRange"):
        build(models.bundle("tiny"), sizes=sizes, gpu="sm89")


def test_a_packed_bundle_explains_itself_elsewhere(trt, bundle_copy, tmp_path, monkeypatch):
    quick_build(bundle_copy)
    out = pack(bundle_copy, tmp_path / "packed").root
    for attempt in (
        lambda: fewstep.load(out, device="cpu"),
        lambda: fewstep.load(out, backend="xla"),
        lambda: build(out),
    ):
        with pytest.raises(BundleError, match="is packed"):
            attempt()
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.Gpu("NVIDIA H100", 90, 0),))
    with pytest.raises(BackendError, match=r"for sm89.*this is sm90.*packed from"):
        fewstep.load(out)


def test_pack_overwrites_nothing_and_copies_nothing_damaged(trt, bundle_copy, tmp_path):
    with pytest.raises(BundleError, match="has no full set of fp32 engines"):
        pack(bundle_copy, tmp_path / "packed")
    path = bundle_copy / quick_build(bundle_copy).engines["step"].file.path
    with pytest.raises(FewstepError, match="already exists"):
        pack(bundle_copy, shutil.copytree(bundle_copy / "tokenizers", tmp_path / "taken"))
    path.write_bytes(b"")
    with pytest.raises(BundleError, match=r"step\.engine has 0 bytes"):
        pack(bundle_copy, tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


def test_inspect_gives_the_memory_of_each_way_to_run(trt, bundle_copy):
    engines = quick_build(bundle_copy, batch=2).engines.values()
    add_variant(bundle_copy, "int8")
    graphs, built, quantized = json.loads(run("inspect", bundle_copy, "--json").stdout)["deployments"]
    sizes = [graph.size for graph in Bundle(bundle_copy).graphs().values()]
    assert (graphs["memory"], graphs["low_memory"]) == (sum(sizes), max(sizes))
    assert built["memory"] == sum(path.stat().st_size for path in engine_files(bundle_copy)) + max(
        engine.scratch for engine in engines
    )
    assert built["low_memory"] < built["memory"]
    assert (quantized["precision"], quantized["target"]) == ("int8", None)
    text = run("inspect", bundle_copy).stdout
    assert all(part in text for part in ("NVIDIA L4", "32x32, batch 2", "not judged", "Weights only"))


def test_doctor_on_a_gpu_that_has_only_tensorrt(trt):
    found = json.loads(run("doctor", "--json").stdout)
    assert found["backends"]["cuda"]["tensorrt"] == found["build"] == {"works": True, "detail": "TensorRT 11.4.0"}
    assert found["backends"]["cpu"]["onnxruntime"]["works"]
    assert "NVIDIA L4, sm89" in run("doctor").stdout


def test_doctor_says_what_to_install(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", tuple)
    monkeypatch.setitem(sys.modules, "fewstep.backends.xla", None)
    backends = json.loads(run("doctor", "--json").stdout)["backends"]
    assert all("No NVIDIA GPU" in finding["detail"] and not finding["works"] for finding in backends["cuda"].values())
    assert how_to_install("xla") in backends["cpu"]["xla"]["detail"]
