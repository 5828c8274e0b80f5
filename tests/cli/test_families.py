"""Each kind of denoiser goes through every command."""

import shutil
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from fewstep.bundle import Bundle
from fewstep_cli.main import main


@pytest.mark.parametrize("model", ["sd15", "lcm-sdxl", "flux-dev"])
def test_every_command(models, tmp_path, model):
    bundle = shutil.copytree(models.bundle(f"tiny:{model}", "fp16"), tmp_path / "bundle")
    small = ["--size", 64, "--steps", 4, "--max-sequence-length", 8]

    def run(command, *options):
        result = CliRunner().invoke(main, [command, str(bundle), *map(str, options)], catch_exceptions=False)
        assert result.exit_code == 0, result.output

    run("calibrate", "--precision", "int8", "--pictures", 2, *small)
    reference = models.checkpoint(f"tiny:{model}")
    run("verify", "--reference", reference, "--pictures", 1, "-o", tmp_path / "report.html", *small)
    run("bench", "--backend", "onnxruntime", "--device", "cpu", "--precision", "int8", "--runs", 1, *small)
    if "lcm" not in model:
        run("tune", "--quick", "--pictures", 8, *small)
        run("generate", "a fox", "--plan", "fast", "--precision", "int8", "-o", tmp_path / "fox.png")
    if find_spec("tensorrt_rtx"):
        run("build", "--gpu", "sm89", "--precision", "int8", "--size", 64, "--no-check")
        assert len(Bundle(bundle).manifest.engines) == len(Bundle(bundle).manifest.graphs)
