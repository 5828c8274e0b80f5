import json
import os
import shutil
from html.parser import HTMLParser

import msgspec
import pytest
from click.testing import CliRunner

from fewstep import IgnoredSettingWarning, RequestError
from fewstep.bundle import Bundle
from fewstep.errors import CheckpointError
from fewstep.manifest.variants import Score
from fewstep_calibration.tune import tune
from fewstep_calibration.verify import verify
from fewstep_cli.main import main
from tests.doubles.machine import driver, trt  # noqa: F401
from tests.variants import QUICK, QUICK_OPTIONS, calibrated


def quickly(bundle, **options):
    return verify(bundle, **{"pictures": 2, "settings": QUICK, "device": "cpu"} | options)


def by_name(found):
    return {(check.subject, check.against): check for check in found.checks}


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = ["verify", str(calibrated(models)), *QUICK_OPTIONS, "--pictures", "2", "--device", "cpu"]
    return lambda *arguments: CliRunner().invoke(main, [*start, *arguments], catch_exceptions=False)


@pytest.fixture
def variants(models, tmp_path):
    return shutil.copytree(calibrated(models), tmp_path / "bundle")


def test_the_report_is_one_file_with_pictures_and_charts(run, tmp_path):
    prompt = "<script>alert(1)</script> 雪"
    (tmp_path / "prompts.txt").write_text(prompt, encoding="utf-8")
    result = run("--prompts", "prompts.txt")
    assert result.exit_code == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "fewstep-verify.html").read_text(encoding="utf-8"))
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 2 * 2 * 3  # variants, pictures, and both sides with their difference
    assert all(source.startswith("data:image/png") for source in sources)
    assert "svg" in dict(tags)
    assert "script" not in dict(tags)
    assert prompt in "".join(texts)


def test_a_threshold_decides_the_exit_status(run):
    result = run("--min-psnr", "99", "--precision", "fp8", "--json")
    (check,) = json.loads(result.stdout)["checks"]
    assert (result.exit_code, check["subject"]) == (1, "fp8")
    assert check["quality"]["worst_psnr"] <= check["quality"]["psnr"] < 99
    assert {name for name, error in check["networks"].items() if error} == {"t5", "denoiser"}
    assert run("--min-psnr", str(check["quality"]["psnr"]), "--precision", "fp8").exit_code == 0


def test_another_file_is_not_overwritten(run, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "is not a report" in run("-o", "mine.html").stderr
    assert (tmp_path / "mine.html").read_text() == "mine"
    os.mkfifo(tmp_path / "pipe")
    assert "is not a report" in run("-o", "pipe").stderr


def test_nothing_to_verify_is_not_a_pass(models):
    with pytest.raises(RequestError, match="nothing to compare"):
        quickly(models.bundle("tiny"))


def test_a_failing_variant_is_verified_only_when_named(variants):
    def fail(manifest):
        failing = msgspec.structs.replace(manifest.variants["fp8"], score=Score(40.0, 39.0, 99.0, met=False))
        return msgspec.structs.replace(manifest, variants=manifest.variants | {"fp8": failing})

    Bundle(variants).update(fail)
    found = quickly(variants)
    assert (found.passed, list(found.skipped)) == (True, ["fp8"])
    assert not quickly(variants, precision="fp8").passed


def test_a_damaged_variant_fails_and_the_other_is_still_judged(variants, tmp_path):
    for path in variants.glob("derived/int8-*/*"):
        path.write_bytes(b"")
    checks = by_name(quickly(variants, output=tmp_path / "report.html"))
    assert "should have" in checks["int8", "fp32"].faults[0]
    assert not checks["fp8", "fp32"].faults


def test_a_plan_is_compared_with_the_sampler_that_it_imitates(bundle_copy):
    settings = {"num_inference_steps": 6, "max_sequence_length": 8}
    fitted = tune(bundle_copy, settings=settings, sizes=[(32, 32)], pictures=8, quick=True, device="cpu")
    with pytest.warns(IgnoredSettingWarning) as warned:
        (check,) = quickly(
            bundle_copy, settings=settings | {"sampler": "heun", "guidance_scale": 20}, pictures=4
        ).checks
    assert [each.message.param for each in warned] == ["sampler", "guidance_scale"]
    assert (check.subject, check.size) == ("fp32, plan fast", (32, 32))
    assert check.quality.psnr == pytest.approx(fitted.quality.psnr, abs=4)


def test_each_of_a_plans_weights_is_verified_and_a_size_that_it_lacks_is_no_failure(models, tmp_path):
    bundle = shutil.copytree(models.bundle("tiny:flux-dev"), tmp_path / "bundle")
    settings = {"num_inference_steps": 2, "max_sequence_length": 8}
    tune(bundle, settings=settings, steps=[3], sizes=[(32, 32), (48, 48)], pictures=2, quick=True, device="cpu")
    next(bundle.glob("derived/plan-*/weights-3-4.json")).write_bytes(b"")
    found = quickly(bundle, settings={}, pictures=1, min_psnr=0)
    assert [(check.subject, check.size[0], bool(check.faults)) for check in found.checks] == [
        (f"fp32, plan fast, {steps} steps", side, steps == 3) for steps in (2, 3) for side in (32, 48)
    ]
    with pytest.raises(RequestError, match="Not verified: plan fast, as it does not cover the size asked for"):
        quickly(bundle)


def test_engines_on_the_tensorrt_double(variants, trt, capsys):  # noqa: F811
    from fewstep_export.engines.build import build

    for precision in ("fp32", "int8"):
        build(variants, precision=precision, sizes=[(64, 64), (32, 48)], check=False)
    options = {"settings": QUICK | {"width": None, "height": None}, "pictures": 1, "device": "cuda"}
    found = quickly(variants, backend="tensorrt", progress=True, **options)
    assert "run on the CPU" in capsys.readouterr().err
    assert (found.passed, found.skipped) == (True, {"fp8 engines": "none are built"})
    assert [(check.subject, check.size) for check in found.checks] == [
        (f"{precision} engines", size) for precision in ("fp32", "int8") for size in [(32, 48), (64, 64)]
    ]
    assert list(quickly(variants, pictures=1).skipped) == ["fp32 engines", "int8 engines"]

    trt.distort = lambda model, outputs: [-output for output in outputs] if "clip_g" in model else outputs
    for check in quickly(variants, backend="tensorrt", precision="fp32", **options).checks:
        assert {name for name, error in check.networks.items() if error > 1e-4} == {"clip_g"}
        assert "clip_g is off" in check.faults[0]


@pytest.mark.parametrize("model", ["sd35-medium", "sdxl", "flux-schnell"])
def test_against_diffusers(models, model):
    (check,) = quickly(models.bundle(f"tiny:{model}"), reference=models.checkpoint(f"tiny:{model}"), pictures=1).checks
    assert check.quality.psnr > 60
    assert {"clip_l", "denoiser", "decoder"} <= check.networks.keys()
    assert max(check.networks.values()) < 1e-3


def test_variants_are_compared_with_diffusers_too_from_a_download_of_only_the_fp16_files(models, tmp_path):
    reference = shutil.copytree(models.checkpoint("tiny"), tmp_path / "checkpoint")
    for path in list(reference.rglob("*.safetensors")):
        path.rename(path.with_suffix(".fp16.safetensors"))
    checks = by_name(quickly(calibrated(models), reference=reference, precision="int8", pictures=1))
    assert checks["int8", "diffusers"].quality.psnr == pytest.approx(checks["int8", "fp32"].quality.psnr, abs=1)


def test_the_wrong_reference(models, tmp_path):
    found = quickly(models.bundle("tiny"), reference=models.checkpoint("tiny:sd3-medium"), pictures=1)
    assert not found.passed
    with pytest.raises(CheckpointError, match="has other latents"):
        quickly(models.bundle("tiny:flux2-klein"), reference=models.checkpoint("tiny:z-image-turbo"), pictures=1)
    with pytest.raises(CheckpointError, match="is not a flux2-klein model"):
        quickly(models.bundle("tiny:flux2-klein"), reference=models.checkpoint("tiny:sd15"), pictures=1)
    with pytest.raises(CheckpointError, match="has no model_index"):
        quickly(models.bundle("tiny"), reference=tmp_path)
    with pytest.raises(RequestError, match="settings has negative_prompt"):
        quickly(models.bundle("tiny"), reference=tmp_path, settings={"negative_prompt": "snow"})
