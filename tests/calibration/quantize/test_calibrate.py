import json
import math
import shutil

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from benchmarks.quantization import write_with_outliers
from fewstep import BackendError, NonFiniteError, Pipeline, RequestError
from fewstep.backends import gpus
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BundleError
from fewstep.manifest import files_in
from fewstep.metrics import psnr
from fewstep_calibration.prompts import read_prompts, split_prompts
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.quantize.network import Network, PerStep
from fewstep_calibration.quantize.probes import HIGH, LOW, MEAN, TOKENS
from fewstep_calibration.quantize.search import fewest_excluded
from fewstep_calibration.quantize.statistics import gather_statistics
from fewstep_calibration.runner import Runner, pictures_of
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.doubles.machine import driver, trt  # noqa: F401
from tests.models import DEMO
from tests.variants import QUICK, QUICK_OPTIONS, calibrated, picture


def quickly(bundle, precision="int8", **options):
    return calibrate(bundle, precision, **{"pictures": 2, "settings": QUICK, "device": "cpu"} | options)


def run(*arguments):
    arguments = ["calibrate", *map(str, arguments), *QUICK_OPTIONS, "--pictures", "2", "--device", "cpu"]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def digests(bundle, precision="int8"):
    return [file.digest for file in files_in(Bundle(bundle).manifest.variants[precision])]


@pytest.fixture
def rendered(monkeypatch):
    """The settings of every picture that is rendered."""
    seen, render = [], Pipeline.render
    monkeypatch.setattr(Pipeline, "render", lambda self, batch, **k: seen.extend(batch) or render(self, batch, **k))
    return seen


def test_a_variant_is_added_and_nothing_else_changes(bundle_copy, rendered):
    result = run(bundle_copy, "--precision", "int8")
    assert result.exit_code == 0
    assert "Use it with --precision int8" in result.stdout
    split = split_prompts(read_prompts())
    assert [one.prompt for one in rendered] == split.fitting[:2] + (split.fitting[:1] + split.held_out[:1]) * 2
    manifest = Bundle(bundle_copy).manifest
    assert manifest.variants["int8"].graphs.keys() == {"denoiser", "conditioning", "t5"}
    assert {path.name for path in bundle_copy.glob("derived/*")} == {
        file.path.split("/")[1] for file in files_in([manifest.variants, manifest.statistics])
    }


def test_the_exported_precision_stays_the_default(models):
    assert picture(calibrated(models)).tobytes() == picture(models.bundle("tiny")).tobytes()
    assert 38 < psnr(picture(calibrated(models), "int8"), picture(calibrated(models))) < 70


def test_variants_share_their_t5(models):
    variants = Bundle(calibrated(models)).manifest.variants
    assert variants["int8"].graphs["t5"] == variants["fp8"].graphs["t5"]


def test_statistics_are_those_of_diffusers_activations(models, bundle_copy):
    from tests.reference import reference_picture, reference_pipeline

    name, seen = "transformer_blocks.1.ff.net.2", []
    layer = reference_pipeline(models.checkpoint("tiny"), t5=True).transformer.get_submodule(name)
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(0, 1).numpy())):
        reference_picture(models.checkpoint("tiny"), "a fox", seed=3, **QUICK | {"num_inference_steps": 6})
    bundle, tokens = Bundle(bundle_copy), np.concatenate(seen)
    pictures = pictures_of(bundle.manifest, ["a fox"], 1, QUICK | {"num_inference_steps": 6}, 3)
    runner = Runner(bundle, "onnxruntime", "cpu", low_memory=True, progress=False)
    statistics = gather_statistics(
        runner, [PerStep(Network(bundle, "denoiser"), Network(bundle, "conditioning"))], pictures, watch=False
    )
    table = statistics.table(name)
    assert statistics.tokens[name] == len(tokens)
    np.testing.assert_allclose(table[[HIGH, LOW, MEAN]], [tokens.max(0), tokens.min(0), tokens.mean(0)], atol=1e-3)
    distances = np.abs(table[TOKENS:, None] - tokens).max(2)
    assert distances.min(1).max() < 1e-3
    assert set(distances.argmin(1) * 6 // len(tokens)) == set(range(6))  # from every step


def test_an_interrupted_run_goes_on_and_gives_the_same_files(models, tmp_path, monkeypatch, rendered):
    whole, stopped = (shutil.copytree(models.bundle("tiny"), tmp_path / name) for name in ("whole", "stopped"))
    monkeypatch.setattr("fewstep_calibration.runner.MAX_BATCH", 1)
    quickly(whole, pictures=3, min_psnr=None)
    render = Pipeline.render

    def interrupt_the_third(self, pictures, **options):
        result = render(self, pictures, **options)
        if len(rendered) == 3 + 3:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Pipeline, "render", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        quickly(stopped, pictures=3, min_psnr=None)
    assert not Bundle(stopped).manifest.variants
    quickly(stopped, pictures=3, min_psnr=None)
    quickly(stopped, "fp8", pictures=3, min_psnr=None)
    assert rendered[6:] == rendered[2:3]
    assert digests(stopped) == digests(whole)


def test_damaged_derived_files_are_made_again(models, tmp_path):
    root = shutil.copytree(calibrated(models), tmp_path / "bundle")
    for path in [*root.glob("derived/statistics-*/*.npz"), *root.glob("derived/encoder-*/*.weights")]:
        path.write_bytes(path.read_bytes()[:100])
    assert not quickly(root, min_psnr=None).replaced
    assert picture(root, "int8").tobytes() == picture(calibrated(models), "int8").tobytes()


def test_the_search_keeps_the_most_sensitive_layers(bundle_copy):
    plain = quickly(bundle_copy, "fp8", keep_t5=True)
    found = quickly(bundle_copy, "fp8", keep_t5=True, min_psnr=plain.assured_psnr + 2)
    assert found.passed
    assert found.replaced
    assert 0.7 < found.share < plain.share
    ranked = sorted((one for one in found.layers if one.error), key=lambda one: -(one.sensitivity**2) / len(one.names))
    kept = [one.scheme is None for one in ranked]
    assert kept == sorted(kept, reverse=True)


def test_the_held_out_pictures_decide_nothing(bundle_copy, monkeypatch):
    render = Runner.render

    def spoil_the_held_out(self, pipeline, pictures, description):
        made = render(self, pipeline, pictures, description)
        return [255 - pixels for pixels in made] if description.startswith("Judging") else made

    monkeypatch.setattr(Runner, "render", spoil_the_held_out)
    result = run(bundle_copy, "--precision", "int8", "--keep-t5")
    variant = Bundle(bundle_copy).manifest.variants["int8"]
    assert (variant.passed, variant.share > 0.95, variant.score.psnr < 20) == (True, True, True)
    assert "100% came out as a different picture" in result.stdout


@given(st.lists(st.floats(0, 50), min_size=1, max_size=200).map(sorted), st.floats(0, 50))
def test_the_search_finds_the_fewest(scores, budget):
    expected = next((at for at, score in enumerate(scores, 1) if score >= budget), len(scores))
    assert fewest_excluded(len(scores), lambda count: scores[count - 1], budget) == expected


def test_a_missed_budget_is_marked_and_never_replaces_a_variant_that_passed(bundle_copy):
    result = run(bundle_copy, "--precision", "int8", "--min-psnr", "99", "--json")
    report, variant = json.loads(result.stdout), Bundle(bundle_copy).manifest.variants["int8"]
    assert (result.exit_code, report["passed"], variant.passed) == (1, False, False)
    assert "misses 99 dB" in result.stderr
    assert variant.score.psnr == report["quality"]["psnr"]
    assert variant.share >= 0.5
    assert picture(bundle_copy, "int8").tobytes() != picture(bundle_copy).tobytes()

    assert "replaces the earlier int8" in run(bundle_copy, "--precision", "int8").stdout
    passing = digests(bundle_copy)
    assert "It is dropped" in run(bundle_copy, "--precision", "int8", "--min-psnr", "99").stderr
    assert digests(bundle_copy) == passing


def with_louder_decoder(models, folder, factor):
    shutil.copytree(models.checkpoint("tiny"), folder)
    (file,) = (folder / "vae").glob("*.safetensors")
    weights = load_file(file)
    weights["decoder.conv_in.weight"] = weights["decoder.conv_in.weight"].astype(np.float32) * factor
    save_file(weights, file)
    return folder


def test_ranges_say_which_precision_to_export_in(models, bundle_copy, tmp_path):
    assert quickly(bundle_copy).ranges.export_precision == "fp16"
    loud = export(with_louder_decoder(models, tmp_path / "loud", 2e4), tmp_path / "fp32", precision="fp32")
    ranges = quickly(loud.root).ranges
    assert (ranges.export_precision, ranges.near_overflow) == ("bf16", ["decoder"])


def test_an_overflow_is_seen_though_onnx_runtime_widens_fp16(models, tmp_path):
    loud = export(with_louder_decoder(models, tmp_path / "loud", 3e5), tmp_path / "fp16")
    assert quickly(loud.root).ranges.peaks["decoder"].value > 65_504


def test_infinity_is_an_error_that_names_the_layer(models, tmp_path):
    loud = export(with_louder_decoder(models, tmp_path / "loud", 3e38), tmp_path / "fp32", precision="fp32")
    with pytest.raises(NonFiniteError, match=r"decoder network overflows at decoder\.conv_in"):
        quickly(loud.root)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "int8 or fp8"),
        ({"min_psnr": math.nan}, "from 0 to 100"),
        ({"min_psnr": -1}, "from 0 to 100"),
        ({"pictures": 0}, "from 1 to 1024"),
        ({"pictures": 10**9}, "from 1 to 1024"),
        ({"activations": "dynamic"}, "per-token"),
        ({"attention": True}, "not in int8"),
        ({"attention": True, "precision": "fp8"}, "fp16 or bf16"),
        ({"prompts": ["a fox"]}, "at least 2"),
        ({"prompts": "a fox"}, "list"),
        ({"settings": {"width": 7}}, "width is 7"),
        ({"backend": "tensorrt"}, "needs an NVIDIA GPU"),
    ],
    ids=str,
)
def test_bad_requests(bundle_copy, rendered, options, message):
    with pytest.raises((RequestError, BackendError), match=message):
        quickly(bundle_copy, **options)
    assert not rendered


def test_a_graph_that_is_not_onnx_is_explained(bundle_copy):
    bundle = Bundle(bundle_copy)
    graph = bundle.manifest.graphs["denoiser"]
    (path := bundle.path(graph.model)).write_text("not a graph")
    graphs = bundle.manifest.graphs | {
        "denoiser": msgspec.structs.replace(graph, model=describe_file(bundle.root, path))
    }
    bundle.update(lambda manifest: msgspec.structs.replace(manifest, graphs=graphs))
    with pytest.raises(BundleError, match="not an ONNX graph"):
        quickly(bundle_copy)


def test_fp8_is_refused_at_the_start_on_an_older_gpu(bundle_copy, monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.Gpu("NVIDIA A10", 86, 24 * 10**9),))
    with pytest.raises(BackendError, match="sm89"):
        quickly(bundle_copy, "fp8", device=None)


def test_on_the_tensorrt_double(bundle_copy, trt):  # noqa: F811
    from fewstep_export.engines.build import build

    assert quickly(bundle_copy, device="cuda").quality.psnr > 38  # though there is no engine for `auto` to find
    assert trt.enqueues
    assert not Bundle(bundle_copy).manifest.engines
    build(bundle_copy, precision="int8", check=False)
    quickly(bundle_copy, activations="static")
    graphs = Bundle(bundle_copy).graphs("int8")
    current = {graph.digest for name, graph in graphs.items() if name not in ("denoiser", "conditioning")}
    assert {engine.graph_digest for engine in Bundle(bundle_copy).manifest.engines} - {
        graphs["conditioning"].digest
    } == current


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_on_a_gpu(models, tmp_path, precision):
    root = shutil.copytree(models.bundle("tiny", "fp16"), tmp_path / "bundle")
    quickly(root, precision, min_psnr=None, backend="xla", device="cuda")
    assert psnr(picture(root, precision, "xla", "cuda"), picture(root)) > 33


DEMO_PROMPTS = DEMO.parent / "prompts.txt"


def test_the_demo_model_survives(models, tmp_path):
    root = shutil.copytree(models.bundle("demo", "fp16"), tmp_path / "bundle")
    steps = {"num_inference_steps": 14}
    for precision, floor in [("int8", 32), ("fp8", 27)]:
        found = calibrate(root, precision, read_prompts(DEMO_PROMPTS), pictures=12, settings=steps, device="cpu")
        assert found.quality.psnr >= floor
        assert found.share >= 0.9


def test_outlier_channels_are_smoothed_away(models, tmp_path):
    checkpoint = write_with_outliers(DEMO, tmp_path / "checkpoint")
    root = export(checkpoint, tmp_path / "bundle", precision="fp32", defaults={"max_sequence_length": 16}).root
    assert psnr(picture(root), picture(models.bundle("demo"))) > 50
    found = calibrate(root, "int8", read_prompts(DEMO_PROMPTS), pictures=8, device="cpu")
    assert found.quality.psnr >= 28
    assert found.share >= 0.9
