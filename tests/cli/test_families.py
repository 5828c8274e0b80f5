"""Each kind of denoiser is calibrated, verified against diffusers and timed."""

import shutil

import pytest
from click.testing import CliRunner

from fewstep_cli.main import main
from tests.marks import slow


@pytest.mark.parametrize("model", ["sd15", slow("lcm-sdxl"), "flux-kontext", slow("flux2-klein"), "z-image-turbo"])
def test_commands(models, tmp_path, model):
    bundle = shutil.copytree(models.bundle(f"tiny:{model}", "fp16"), tmp_path / "bundle")
    small = ["--size", 64, "--steps", 4, "--max-sequence-length", 32]

    def run(command, *options):
        result = CliRunner().invoke(main, [command, str(bundle), *map(str, options)], catch_exceptions=False)
        assert result.exit_code == 0, result.output

    run("calibrate", "--precision", "int8", "--pictures", 2, *small)
    reference = models.checkpoint(f"tiny:{model}")
    run("verify", "--reference", reference, "--pictures", 1, "-o", tmp_path / "report.html", *small)
    run("bench", "--backend", "onnxruntime", "--device", "cpu", "--precision", "int8", "--runs", 1, *small)


def test_keeping_an_encoder_that_is_not_there_is_reported(models, tmp_path):
    bundle = shutil.copytree(models.bundle("tiny:ddpm-cifar10"), tmp_path / "bundle")
    options = ["--precision=int8", "--keep-t5", "--pictures=1", "--steps=1", "--min-psnr=0", "--device=cpu"]
    assert "Note: --keep-t5 has no effect" in CliRunner().invoke(main, ["calibrate", str(bundle), *options]).stderr
