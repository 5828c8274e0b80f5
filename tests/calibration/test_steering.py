"""`calibrate`, `tune`, `verify` and `bench` with control and IP-Adapter pictures."""

import json
import shutil

import pytest
from click.testing import CliRunner

import fewstep
from demo.evaluate import CONTROLNET, placed_share
from demo.outlines import outline
from demo.shapes import shuffled_prompts
from fewstep.errors import RequestError
from fewstep.manifest.adapters import control_graph
from fewstep.manifest.stored import read_manifest
from fewstep.metrics import psnr
from fewstep.stages.executor import Executor
from fewstep_calibration import bench
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.runner import pictures_of
from fewstep_calibration.tune import tune
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.adapters import controlled_bundle, drawn
from tests.models import DEMO

PROMPTS = shuffled_prompts()[:8]
MAPS = [outline(prompt, seed) for seed, prompt in enumerate(PROMPTS[:4])]


@pytest.fixture
def bundle(tmp_path):
    """The demo model with its ControlNet under two names."""
    defaults = {"max_sequence_length": 16, "num_inference_steps": 8}
    controlnets = {"outline": CONTROLNET, "other": CONTROLNET}
    return export(DEMO, tmp_path / "bundle", precision="fp32", controlnets=controlnets, defaults=defaults).root


def test_the_commands_quantize_cover_and_verify_the_controlnet_that_has_maps(bundle, tmp_path):
    def command(name, *arguments):
        shared = [f"--control=outline={tmp_path}/maps:0.9", f"--prompts={tmp_path}/prompts.txt", "--device=cpu"]
        result = CliRunner().invoke(main, [name, str(bundle), *shared, *arguments])
        assert result.exit_code == 0, result.output
        return result.stdout

    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    (tmp_path / "maps").mkdir()
    for at, image in enumerate(MAPS):
        image.save(tmp_path / "maps" / f"{at}.png")
    assert "stay as exported, and were not judged: other." in command("calibrate", "--precision=int8", "--pictures=4")
    variant, exported = read_manifest(bundle).variants["int8"], read_manifest(bundle).graphs
    assert {name for name in variant.graphs if "/" in name} == {"outline/controlnet", "outline/conditioning"}
    assert variant.graphs["outline/controlnet"].size < exported["outline/controlnet"].size / 2

    tuned = command("tune", "--precision=int8", "--pictures=8", "--quick", "--size=64x64", "--guidance=7")
    assert "outline from 0 to 0.9" in tuned
    found = json.loads(command("verify", "--pictures=2", "--json", f"-o{tmp_path}/report.html"))
    assert [check["subject"] for check in found["checks"]] == ["int8", "int8, plan fast"]
    assert 0 < found["checks"][0]["networks"]["outline/controlnet"] < 0.1

    with fewstep.load(bundle, device="cpu", precision="int8", plan="fast") as pipeline:
        assert placed_share(pipeline, PROMPTS, plan="fast", controlnet_conditioning_scale=0.9) >= 0.9
        covered = {"control_image": {"outline": MAPS[0]}, "controlnet_conditioning_scale": 0.5}
        assert [pipeline.prepare("", **options)[0].plan for options in ({}, covered)] == ["fast", "fast"]
        for change, message in [
            ({"control_image": {"other": MAPS[0]}}, "control_image is other at 0.5, .* only outline from 0 to 0.9"),
            ({"controlnet_conditioning_scale": 1}, "control_image is outline at 1,"),
            ({"control_guidance_end": 0.5}, "control_guidance_end is 0.5, .* covers only 1"),
        ]:
            assert pipeline.prepare("", **covered | change)[0].plan is None
            with pytest.raises(RequestError, match=message):
                pipeline.prepare("", plan="fast", **covered | change)


def test_the_search_weighs_a_controlnets_layers_too(bundle):
    settings = {"control_image": {"outline": MAPS[0]}, "num_inference_steps": 1}
    report = calibrate(bundle, "fp8", PROMPTS, min_psnr=99, pictures=1, settings=settings, keep_t5=True, device="cpu")
    own = [layer for layer in report.layers if layer.names[0].startswith("outline/") and layer.error is not None]
    assert len(own) > 10
    assert all(0 < layer.sensitivity < 0.5 for layer in own)


@pytest.mark.slow
def test_a_unet_with_a_controlnet_and_an_ip_adapter(models, tmp_path):
    bundle = shutil.copytree(controlled_bundle(models, "sd15"), tmp_path / "bundle")
    steering = {"control_image": {"a": drawn(1, 64, 64)}, "ip_adapter_image": drawn(2)}
    settings = steering | {"num_inference_steps": 2, "sampler": "euler", "guidance_scale": 2.0}
    calibrate(bundle, "int8", PROMPTS, min_psnr=None, pictures=1, settings=settings, device="cpu")
    with fewstep.load(bundle, device="cpu") as exact, fewstep.load(bundle, device="cpu", precision="int8") as rounded:
        assert 25 < psnr(*(each.generate("a fox", seed=0, **settings).images[0] for each in (exact, rounded))) < 70

    with pytest.raises(RequestError, match="control_guidance_end, which a plan cannot record"):
        tune(bundle, PROMPTS, settings=settings | {"control_guidance_end": 0.5})
    settings |= {"control_image": None, "ip_adapter_scale": 0.5}
    report = tune(bundle, PROMPTS, settings=settings, sizes=[(64, 64)], pictures=4, quick=True, device="cpu")
    assert "IP-Adapter" in report.groups
    with fewstep.load(bundle, device="cpu", plan="fast") as pipeline:
        assert pipeline.prepare("", ip_adapter_image=drawn(3), ip_adapter_scale=0.4)[0].plan == "fast"
        with pytest.raises(RequestError, match=r"control_image is a at 1, .* only requests without it"):
            pipeline.prepare("", plan="fast", control_image=steering["control_image"])


def test_maps_of_any_shape_are_cropped_and_some_are_held_out(models):
    manifest = read_manifest(controlled_bundle(models, "sd15"))
    settings = {"control_image": [{"a": drawn(seed, 70 + 20 * seed, 90)} for seed in range(4)], "width": 96}
    fitting, held_out = (pictures_of(manifest, [""], 4, settings, 0, held_out=each) for each in (False, True))
    assert {picture.size for picture in fitting + held_out} == {(96, 64)}
    fitted, judged = ({picture.control_image["a"] for picture in each} for each in (fitting, held_out))
    assert (len(fitted), len(judged), len(fitted | judged)) == (3, 1, 4)


def test_bench_runs_the_controlnet_that_has_a_map(bundle, tmp_path, monkeypatch):
    ran, run = set(), Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, name, *rest: ran.add(name) or run(self, name, *rest))
    monkeypatch.setattr(bench, "measure", lambda *request: bench._measure(*request, 0))
    MAPS[0].save(tmp_path / "map.png")
    options = [f"--control=other={tmp_path}/map.png", "--steps=1", "--runs=1", "--backend=onnxruntime", "--device=cpu"]
    assert CliRunner().invoke(main, ["bench", str(bundle), *options]).exit_code == 0
    assert [control_graph(name, "controlnet") in ran for name in ("outline", "other")] == [False, True]
