"""`fewstep optimize`, and the defaults that it leaves. Where there is a GPU, it and TensorRT are test doubles."""

import functools
import json
import shutil
from contextlib import closing

import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import fewstep
from fewstep.backends import gpus
from fewstep.bundle import Bundle
from fewstep.manifest.engines import SizeRange
from fewstep.metrics import psnr
from fewstep.server.config import Config
from fewstep.server.service import Service
from fewstep_calibration import bench
from fewstep_calibration import optimize as package
from fewstep_calibration.optimize import optimize, steps
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.tune import tune
from fewstep_cli.main import main
from tests.doubles import machine
from tests.models import DEMO, ROOT

driver, trt = machine.driver, machine.trt

PROMPTS = [f"a confidential {colour} circle" for colour in ("red", "green", "blue", "white")]
SMALL = {"pictures": 4, "quick": True}
RECIPE = {"sizes": [SizeRange((24, 24), (32, 32))], "guidance": (2, 3), "steps": [6], "min_psnr": 20}
DEFAULTS = {"defaults": {"max_sequence_length": 8}}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assumed_time(self, precision, plan):
    """Stands in for the clock: 8 bits are ten times as fast, and a plan twice."""
    return (0.1 if precision in ("int8", "fp8") else 1) * (0.5 if plan else 1)


@pytest.fixture(autouse=True)
def quick_and_untimed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(package, "optimize", functools.partial(optimize, **SMALL))
    monkeypatch.setattr(steps.Steps, "_time", assumed_time)


@pytest.fixture
def shared(models):
    """The demo model, optimized for the CPU."""
    options = {"exporting": DEFAULTS, "device": "cpu", **RECIPE, **SMALL}
    return models.once("optimized", lambda path: optimize(DEMO, path, PROMPTS, **options))


@pytest.fixture
def optimized(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "optimized")


def chosen(bundle, **options):
    with fewstep.load(bundle, **options) as pipeline:
        return pipeline.precision, pipeline.plan


def again(bundle, **changes):
    return optimize(DEMO, bundle, PROMPTS, **{"exporting": DEFAULTS, "device": "cpu"} | RECIPE | SMALL | changes)


def test_the_default_is_fast_and_the_exact_picture_is_one_option_away(shared, models):
    request = {"prompt": "a red circle", "seed": 3, "width": 32, "height": 32, "num_inference_steps": 6}
    request |= {"guidance_scale": 3, "max_sequence_length": 8}
    with fewstep.load(models.bundle("demo"), device="cpu") as pipeline:
        expected = pipeline.generate(**request).images[0]
    with fewstep.load(shared, device="cpu") as fast, fewstep.load(shared, device="cpu", exact=True) as exact:
        made = fast.generate("a red circle", seed=3)
        assert (fast.precision, made.settings[0].plan) == ("int8", "optimized-int8")
        assert 15 < psnr(made.images[0], expected) < 60
        assert exact.generate("a red circle", seed=3).images[0].tobytes() == expected.tobytes()
        assert fast.prepare("a", num_inference_steps=5)[0].plan is None
    assert chosen(shared, device="cpu", precision="fp32") == ("fp32", "optimized-fp32")
    assert chosen(shared, device="cpu", plan="") == ("int8", None)
    with pytest.raises(fewstep.RequestError, match="exact is True; that means fp32 and no plan, not int8"):
        fewstep.load(shared, exact=True, precision="int8")


def test_the_command_line_and_the_server_take_the_default(shared):
    def plan(*options):
        return json.loads(run("generate", shared, "a", "--device=cpu", "--json", *options).stdout)["settings"][0][
            "plan"
        ]

    assert [plan(), plan("--steps=5"), plan("--exact"), plan("--plan=")] == ["optimized-int8", None, None, None]
    assert "--exact is True" in run("generate", shared, "a", "--exact", "--plan=optimized-fp32").stderr
    for exact, expected in (False, "optimized-int8"), (True, None):
        with closing(Service(Config(str(shared), device="cpu", exact=exact))) as service:
            assert service.pipeline.result().plan == service.description["default_plan"] == expected
    shown = run("inspect", shared).stdout
    assert "20 dB on the CPU; 24x24 to 32x32; guidance 2 to 3; 6 steps; 4 prompts" in shown
    assert "int8 with plan optimized-int8" in shown
    assert "confidential" not in (shared / "manifest.json").read_text()


def test_other_commands_start_from_the_exported_precision(optimized, monkeypatch):
    loaded, load = [], fewstep.load
    monkeypatch.setattr(fewstep, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    for precision in None, "int8":
        tune(optimized, PROMPTS, precision=precision, sizes=[(24, 24)], guidance=(3, 3), device="cpu", **SMALL)
    assert [(each.precision, each.plan) for each in loaded] == [("fp32", None), ("int8", None), ("fp32", None)]
    monkeypatch.setattr(
        "fewstep_calibration.bench.measure", lambda loading, *request: bench._measure(loading, *request, 0)
    )
    timed = run("bench", optimized, "--backend=onnxruntime", "--device=cpu", "--plan=fast", "--runs=1", "--json")
    cases = [(row["precision"], row["plan"]) for row in json.loads(timed.stdout)["measurements"]]
    assert cases == [("fp32", None), ("fp32", "fast"), ("int8", None), ("int8", "fast")]
    assert chosen(optimized, device="cpu") == ("int8", "optimized-int8")


def test_a_default_that_another_command_changes_is_dropped(optimized, caplog):
    calibrate(optimized, "int8", pictures=1, min_psnr=None, device="cpu")
    assert "int8 with plan optimized-int8, so that is no longer a default" in caplog.text
    assert chosen(optimized, device="cpu") == ("fp32", "optimized-fp32")


def test_a_run_that_is_stopped_goes_on_from_there(shared, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    tuned = []
    monkeypatch.setattr(steps, "tune", lambda *a, **k: tuned.append(k["precision"]) or tune(*a, **k))
    with monkeypatch.context() as patch:
        patch.setattr(steps, "calibrate", stop)
        with pytest.raises(KeyboardInterrupt):
            again(tmp_path / "b")
    assert chosen(tmp_path / "b", device="cpu") == ("fp32", "optimized-fp32")
    tuned.clear()
    report = again(tmp_path / "b")
    assert set(tuned) == {"int8"}
    assert Bundle(tmp_path / "b").manifest.presets == Bundle(shared).manifest.presets
    monkeypatch.setattr(steps, "tune", stop)
    assert again(tmp_path / "b") == report


def test_a_budget_that_nothing_meets_leaves_the_exact_picture(optimized, monkeypatch):
    monkeypatch.setattr(steps, "calibrate", functools.partial(calibrate, activations="static"))
    monkeypatch.setattr("fewstep_calibration.quantize.candidates.Candidates._search", lambda *_: ([], 0))
    (optimized.parent / "prompts.txt").write_text("\n".join(PROMPTS))
    result = run(
        "optimize", DEMO, optimized, "--like", optimized, "--prompts=prompts.txt", "--min-psnr=90", "--device=cpu"
    )
    assert "Nothing faster keeps 90 dB" in result.stdout
    assert all(
        part in result.stderr for part in ("No shorter plan reaches 90 dB", "int8 is not used: it does not keep")
    )
    assert (chosen(optimized, device="cpu"), Bundle(optimized).manifest.plans) == (("fp32", None), {})


def test_a_plan_that_falls_short_on_unseen_pictures_is_fitted_again(optimized, monkeypatch):
    aims, judged = [], steps.Steps._judged
    monkeypatch.setattr(steps, "tune", lambda *a, **k: aims.append(k["min_psnr"]) or tune(*a, **k))
    monkeypatch.setattr(steps.Steps, "_judged", lambda *a: (judged(*a)[0], 0.5))
    monkeypatch.setattr(steps.Steps, "_variants", lambda _: [])
    assert again(optimized, min_psnr=15).after.plan is None
    assert (aims, Bundle(optimized).manifest.plans) == ([15, 16.5, 18], {})


def test_a_few_step_model_gets_no_plan_and_no_variant_that_is_slower(tmp_path, monkeypatch):
    monkeypatch.undo()
    seconds = iter([2, 1, 1, 1, 1])
    monkeypatch.setattr(steps, "time_runs", lambda *_: bench.Timing(0, next(seconds), 0, {}))
    exporting = {"loras": {ROOT / "demo" / "lcm-lora.safetensors": 1}, "defaults": {"sampler": "lcm"}, "t5": False}
    report = again(tmp_path / "b", exporting=exporting, steps=[2], guidance=(1, 1))
    assert report.after == report.before
    assert all(part in " ".join(report.notes) for part in ("adds fresh noise", "2.00 times as long"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--no-t5"], "differs in its t5"),
        (["--sampler=heun"], "differs in its sampler"),
        (["--precision=fp16"], "exported in fp32"),
        (["--guidance=1:4"], "--guidance is"),
        (["--gpu=rtx"], "compute capability"),
        (["--like=optimized"], "--prompts, which had 4"),
    ],
)
def test_a_mistake_changes_nothing(optimized, arguments, message):
    before = Bundle(optimized).manifest
    assert message in run("optimize", DEMO, optimized, "--device=cpu", *arguments).stderr
    assert Bundle(optimized).manifest == before


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("demo", ["--size=25"], "multiple of 8"),
        ("demo", ["--guidance=1:4"], "--guidance is 1:4;"),
        ("demo", ["--steps=201"], "--steps is 201; optimize takes at most 200"),
        ("demo", ["--control", f"a={ROOT / 'demo' / 'outline.png'}"], "no ControlNet"),
        ("demo", ["--sigmas=1,0.5", "--steps=3"], "--steps is 3, and the sigmas make another number"),
        ("demo", ["--precision=bf16", "--gpu=sm75"], "--precision is 'bf16'; an sm75 GPU cannot run it"),
        ("demo", ["--precision=bf16", "--backend=onnxruntime"], "onnxruntime cannot run bf16"),
        ("tiny:ddpm-cifar10", [], "--steps is 1000 by default;"),
    ],
)
def test_a_mistake_is_refused_before_any_weight_is_copied(models, tmp_path, monkeypatch, model, arguments, message):
    monkeypatch.setattr("fewstep_export.export.save_graph", None)
    assert message in run("optimize", models.checkpoint(model), "b", "--device=cpu", *arguments).stderr
    assert not list(tmp_path.iterdir())


def test_steps_that_are_not_a_list_are_refused():
    with pytest.raises(fewstep.RequestError, match="steps is 4; it must be a list"):
        again("b", steps=4)


def test_like_fetches_what_was_on_the_hub_and_asks_for_the_rest(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(steps.Steps, "_variants", lambda _: [])
    lora, outline = ROOT / "demo" / "lcm-lora.safetensors", ROOT / "demo" / "outline.png"
    commit = hub.push("acme/outline", ROOT / "demo" / "controlnet")
    first = ["--controlnet=edge=acme/outline", f"--lora={lora}:0.1", f"--control=edge={outline}:0.5", "--no-t5"]
    small = ["--size=24", "--sampler=euler", "--steps=3", "--guidance=1", "--min-psnr=5", "--max-sequence-length=4"]
    assert run("optimize", DEMO, "old", *first, *small, "--device=cpu").exit_code == 0
    hub.push("acme/outline", {"README.md": b"moved"})
    refused = run("optimize", DEMO, "new", "--like=old", "--device=cpu").stderr
    assert "--lora FILE:0.1, which was lcm-lora.safetensors; --control for edge" in refused
    assert (
        run("optimize", DEMO, "new", "--like=old", first[1], f"--control=edge={outline}", "--device=cpu").exit_code == 0
    )
    old, new = (Bundle(name).manifest for name in ("old", "new"))
    assert (new.provenance, new.recipe, new.defaults, new.presets) == (
        old.provenance,
        old.recipe,
        old.defaults,
        old.presets,
    )
    assert new.provenance.controlnets["edge"].revision == commit
    assert new.plans["optimized-fp32"].covers.controlnets == {"edge": 0.5}


def test_with_no_tensorrt_and_no_gpu_it_does_the_rest(optimized, monkeypatch):
    monkeypatch.setattr(steps.Steps, "_variants", lambda _: [])
    report = again(optimized, gpu="sm90")
    assert (report.after.seconds, report.built) == (None, [])
    assert report.after.evaluations < report.before.evaluations
    assert "No engines were built" in report.notes[0]


def test_on_a_gpu_a_fine_tune_needs_only_its_own_engines(trt, tmp_path, monkeypatch, caplog):
    checkpoint = shutil.copytree(DEMO, tmp_path / "model")
    small = RECIPE | {"steps": [3], "min_psnr": 5, "exporting": DEFAULTS | {"precision": "fp32"}}
    monkeypatch.setattr("fewstep_export.engines.build.compare_engines", lambda *_, **__: {})
    report = optimize(checkpoint, "old", PROMPTS, **small, **SMALL)
    assert (report.after.precision, report.after.plan) == chosen("old") == ("fp8", "optimized-fp8")
    assert {"t5", "decoder", "denoiser"} < set(report.built)

    weights = checkpoint / "transformer" / "diffusion_pytorch_model.safetensors"
    save_file({name: array * array.dtype.type(1.01) for name, array in load_file(weights).items()}, weights)
    with pytest.raises(fewstep.BundleError, match=r"was exported from model .* --like"):
        optimize(checkpoint, "old", PROMPTS, **small, **SMALL)
    assert set(optimize(checkpoint, "new", PROMPTS, like="old", **SMALL).built) == {"conditioning", "denoiser"}

    assert json.loads(run("build", "new", "--no-check", "--json").stdout)["precision"] == "fp8"
    assert run("pack", "new", "packed").exit_code == 0
    assert chosen("packed") == ("fp8", "optimized-fp8")
    with pytest.raises(fewstep.BundleError, match="packed with only fp8"):
        fewstep.load("packed", exact=True)
    assert chosen("new", exact=True) == ("fp32", None)
    assert chosen("new", device="cpu") == ("fp32", "optimized-fp32")
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.Gpu("NVIDIA A10", 86, 0),))
    assert json.loads(run("build", "new", "--no-check", "--json").stdout)["precision"] == "fp32"
    assert chosen("new") == ("fp32", "optimized-fp32")
    assert "fp8 needs sm89" in caplog.text
