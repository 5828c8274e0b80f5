"""Real engines for sm89, built by TensorRT-RTX with no GPU. They cannot be run here, but their kernels can be read."""

import errno
import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import msgspec
import onnx
import pytest
from click.testing import CliRunner

pytest.importorskip("tensorrt_rtx")

from fewstep.backends import gpus
from fewstep.backends.tensorrt.library import open_library
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BackendError, BundleError
from fewstep.io.caches import read_cache, write_cache
from fewstep.manifest.engines import SizeRange, Target
from fewstep_cli.main import main
from fewstep_export.engines import compiler
from fewstep_export.engines.build import build
from fewstep_export.engines.kernels import count_kernels, list_kernels, profile_costs
from fewstep_export.engines.pack import pack
from fewstep_export.engines.profiles import shapes_for
from fewstep_export.engines.targets import Toolchain, choose_toolchain
from tests.doubles import machine
from tests.loras import with_room

driver = machine.driver


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", tuple)
    monkeypatch.setenv("FEWSTEP_CACHE_GB", "0")


@pytest.fixture(scope="module")
def built(models, tmp_path_factory):
    """The command's report on the tiny fp16 bundle, which has moved to a folder with an awkward name."""
    root = shutil.copytree(models.bundle("tiny", "fp16"), tmp_path_factory.mktemp("engines") / "моя модель 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpus, "find_gpus", tuple)
        patch.setenv("FEWSTEP_CACHE_GB", "0")
        result = CliRunner().invoke(main, ["build", str(root), "--gpu", "sm89", "--json"], catch_exceptions=False)
    return root, json.loads(result.stdout)


def compile_one(bundle, name, path, sizes=((32, 32),), graph=None, **options):
    graph = graph or bundle.graphs()[name]
    profiles = shapes_for(bundle.manifest, name, graph, sizes, 1).profiles
    return compiler.compile_graph(choose_toolchain("sm89", set()), bundle, graph, profiles, path, **options)


def count_attention(bundle, name):
    model = onnx.load(bundle.graph_path(bundle.graphs()[name]), load_external_data=False)
    return sum(node.op_type == "Attention" for node in model.graph.node)


def test_every_attention_is_one_fp16_kernel(built):
    root, report = built
    for name, graph in Bundle(root).graphs().items():
        kernels = report["engines"][name]["kernels"]
        if name in ("clip_l", "clip_g", "t5", "denoiser"):  # a real VAE's one head is too large to fuse
            assert kernels["attention"] == {"fp16": count_attention(Bundle(root), name)}
        assert kernels["products"].keys() == ({"fp16"} if graph.weights else set())


def test_engines_are_recorded_and_then_reused(built):
    root, report = built
    bundle = Bundle(root)
    assert report["seconds"].keys() == bundle.graphs().keys()
    assert all(bundle.path(engine.file).stat().st_size > 10_000 for engine in bundle.manifest.engines)
    assert report["engines"]["denoiser"]["scratch"] > 0
    table = CliRunner().invoke(main, ["build", str(root), "--gpu", "8.9"], catch_exceptions=False)
    assert table.stdout.count("reused") == len(bundle.graphs())
    assert "not compared with their graphs" in table.stdout
    assert not table.stderr
    assert Bundle(root).manifest == bundle.manifest


def test_an_sd3_block_is_15_kernels(models, tmp_path):
    """Attention, 8 products, 4 norms, and one copy each to join the image's and the text's tokens and to split them."""
    kernels = list(
        list_kernels(compile_one(Bundle(models.bundle("tiny:sd3-medium", "fp16")), "denoiser", tmp_path / "e"))
    )
    first, second, *_ = (at for at, kernel in enumerate(kernels) if kernel.is_attention)
    assert sum(kernel.is_product for kernel in kernels[first:second]) == 8
    assert second - first <= 15


def test_sd3_without_t5_builds(models, tmp_path):
    bundle = Bundle(models.bundle("tiny", "fp16", t5=False))
    assert count_kernels(compile_one(bundle, "conditioning", tmp_path / "engine")).products.keys() == {"fp16"}


@pytest.mark.parametrize("name", ["clip_l", "t5"])
def test_text_encoders_with_room_for_loras_are_fused(models, tmp_path, name):
    bundle = Bundle(with_room(models, "tiny", "fp16"))
    assert count_kernels(compile_one(bundle, name, tmp_path / "e")).attention == {"fp16": count_attention(bundle, name)}


def test_each_profile_has_its_own_cost(models, tmp_path):
    bundle, sizes = Bundle(models.bundle("tiny")), [(32, 32), SizeRange((32, 32), (512, 512))]
    alone = [profile_costs(compile_one(bundle, "step", tmp_path / "e", [size]), 1)[0] for size in sizes]
    exact, ranged = profile_costs(compile_one(bundle, "step", tmp_path / "e", sizes), 2)
    assert [exact.kernels, ranged.kernels] == [cost.kernels for cost in alone]
    assert exact.kernels.total > 0
    assert exact.scratch < ranged.scratch == pytest.approx(alone[1].scratch, rel=0.1)


def test_weights_may_lie_in_another_folder(bundle_copy, tmp_path):
    bundle = Bundle(bundle_copy)
    graph = bundle.graphs()["conditioning"]
    moved = (bundle_copy / graph.model.path).rename(bundle_copy / "elsewhere.onnx")
    graph = msgspec.structs.replace(graph, model=describe_file(bundle.root, moved))
    assert count_kernels(compile_one(bundle, "conditioning", tmp_path / "engine", graph=graph)).products


def test_a_graph_that_tensorrt_refuses_gives_its_reason(bundle_copy, tmp_path, capfd):
    bundle = Bundle(bundle_copy)
    graph = bundle.graphs()["step"]
    path = bundle.root / graph.model.path
    path.write_bytes(path.read_bytes().replace(b"ReduceSum", b"ReduceXyz"))
    graph = msgspec.structs.replace(graph, model=describe_file(bundle.root, path))
    with pytest.raises(BackendError, match=r"cannot build .*step\.onnx for sm89: .*(ReduceXyz|[Pp]lugin)") as raised:
        compile_one(bundle, "step", tmp_path / "engine", graph=graph)
    assert "smaller size" not in str(raised.value)
    assert not capfd.readouterr().out


def test_a_full_disk_is_reported_as_such(models):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"):
        compile_one(Bundle(models.bundle("tiny")), "step", SimpleNamespace(open=lambda mode: Full()))


@pytest.mark.parametrize(
    ("gpu", "message"), [(None, "--gpu sm89"), ("sm90", r"has such a GPU.*covers only .*sm89.*\[tensorrt\]")]
)
def test_a_gpu_that_cannot_be_built_for_is_refused(models, gpu, message):
    with pytest.raises(BackendError, match=message):
        build(models.bundle("tiny"), gpu=gpu)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_damaged_timing_cache_is_replaced(tmp_path, monkeypatch):
    """On TensorRT-RTX's bindings, which keep the calls that only TensorRT needs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library, target = open_library("tensorrt_rtx"), Target("tensorrt", "11.4", 89, "NVIDIA L4", "linux-x86_64")
    toolchain, name = SimpleNamespace(library=SimpleNamespace(is_rtx=False), target=target), f"tensorrt/{target.key}"
    write_cache(f"{name}.timings", b"junk")
    builder = library.trt.Builder(library.logger)
    with compiler._timing_cache(toolchain, builder.create_builder_config()):
        pass
    assert read_cache(f"{name}.timings") != b"junk"


def test_the_steps_that_only_tensorrt_itself_takes(models, driver, tmp_path, monkeypatch):
    """TensorRT-RTX's builder stands in for TensorRT's, on the CUDA double, and a test double for the inspector."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library, bundle = open_library("tensorrt_rtx"), Bundle(models.bundle("tiny"))
    tools, events = compiler._polygraphy(library), []
    layer = "Name: fc, LayerType: gemm, Inputs: [ { Format/Datatype: Half }], Outputs: []"
    inspector = SimpleNamespace(get_engine_information=lambda _: layer)

    def create_network(*, strongly_typed):
        assert strongly_typed, "TensorRT 10 would make an fp32 engine"
        builder, network = tools.create_network(strongly_typed=True)
        weakref.finalize(builder, lambda: events.append(("freed on the device", bool(driver.contexts))))
        return builder, network

    def create_config(**options):
        def create(builder, network):
            config = tools.CreateConfig(**options)(builder, network)
            config.num_compute_capabilities = 1
            config.set_compute_capability(library.trt.ComputeCapability.SM89, 0)
            return config

        return create

    def create_timing_cache(config, saved, create=library.trt.IBuilderConfig.create_timing_cache):
        events.append(("timings", saved))
        return create(config, saved)

    stand_in = SimpleNamespace(Profile=tools.Profile, create_network=create_network, CreateConfig=create_config)
    monkeypatch.setattr(compiler, "_polygraphy", lambda _: stand_in)
    monkeypatch.setattr(library.trt.IBuilderConfig, "create_timing_cache", create_timing_cache)
    monkeypatch.setattr(library, "is_rtx", False)
    monkeypatch.setattr(library, "runtime", lambda: None)
    monkeypatch.setattr(library, "load_engine", lambda _: SimpleNamespace(create_engine_inspector=lambda: inspector))
    toolchain, graph = Toolchain(library, library.target(machine.L4), 0), bundle.graphs()["step"]
    profiles = shapes_for(bundle.manifest, "step", graph, [(32, 32)], 1).profiles
    for _ in range(2):
        saved = read_cache(f"tensorrt/{toolchain.target.key}.timings")
        log = compiler.compile_graph(toolchain, bundle, graph, profiles, tmp_path / "engine")
        assert events[-2:] == [("timings", saved), ("freed on the device", True)]
    assert saved
    assert msgspec.structs.astuple(count_kernels(log)) == (1, {"fp16": 1}, {})


def test_tensorrts_phases_are_reported_while_it_builds(models, tmp_path, monkeypatch):
    reported, compile_ = threading.Event(), compiler._compile

    def on_progress(status):
        if re.search(r"\w \d+/\d+$", status):
            reported.set()

    # The build does not end until a step has been reported, however quick it is.
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: compile_(*arguments) and reported.wait(20))
    compile_one(Bundle(models.bundle("tiny")), "step", tmp_path / "engine", on_progress=on_progress)
    assert reported.is_set()


def test_ctrl_c_stops_a_build_and_keeps_the_finished_engines(models, tmp_path):
    root = shutil.copytree(models.bundle("tiny", "fp16"), tmp_path / "bundle")
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from fewstep_cli.main import main; main()"
    )
    with subprocess.Popen([sys.executable, "-c", code, "build", root, "--gpu", "sm89"], stderr=subprocess.PIPE) as run:
        while run.poll() is None and not (Bundle(root).manifest.engines and len(list(root.glob("*/*/*.engine"))) > 1):
            time.sleep(0.02)
        run.send_signal(signal.SIGINT)
        assert b"Traceback" not in run.communicate()[1]
    engines = Bundle(root).manifest.engines
    assert run.returncode == 1
    assert 0 < len(engines) < len(Bundle(root).graphs())
    assert len(list(root.glob("*/*/*.engine"))) == len(engines)


def test_a_packed_bundle_has_none_of_its_owners_prompts_pictures_or_paths(built, tmp_path):
    root = shutil.copytree(built[0], tmp_path / "bundle")
    (prompts := tmp_path / "prompts.txt").write_text("confidential fox\nconfidential owl\n")
    small = ["--pictures=2", "--quick", "--steps=2", "--size=32", "--max-sequence-length=4", "--device=cpu"]
    CliRunner().invoke(main, ["tune", str(root), f"--prompts={prompts}", *small], catch_exceptions=False)

    def private(folder):
        held = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        return {
            text for text in ("confidential", "data:image", "моя модель", tmp_path.parent.name) if text.encode() in held
        }

    assert private(root) >= {"confidential", "data:image"}
    packed = pack(root, tmp_path / "packed")
    assert not private(packed.root)
    assert all(packed.path(anchor.file) for anchor in packed.manifest.plans["fast"].fits[0].anchors)


def test_the_command_that_pack_advises_builds_what_it_needs_with_no_warning(models, tmp_path, caplog):
    """This model's class labels only count the rows, and TensorRT warns of such an input."""
    root = shutil.copytree(models.bundle("tiny:ddpm-cifar10", "fp16"), tmp_path / "my bundle")
    with pytest.raises(BundleError, match="with your kind of GPU") as refusal:
        pack(root, tmp_path / "packed")
    _, *arguments = shlex.split(str(refusal.value).split("`")[1])
    built = CliRunner().invoke(main, arguments)
    assert (built.exit_code, "class_labels" in built.output + caplog.text) == (0, False)
    assert pack(root, tmp_path / "packed").manifest.packed == "fp16"
