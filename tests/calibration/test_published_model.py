"""The fast path on a denoiser that someone else trained."""

import pytest
from click.testing import CliRunner
from PIL import Image

from fewstep.bundle import Bundle
from fewstep.metrics import psnr
from fewstep_cli.main import main


@pytest.mark.hub
def test_a_plan_and_int8_keep_its_photographs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in [
        "export google/ddpm-cifar10-32 b --sampler ddim --schedule even --steps 28 --no-clip-sample",
        "tune b --pictures 4 --quick --device cpu",
        "calibrate b --precision int8 --pictures 2 --steps 10 --device cpu",
        "generate b --seed 0 -o exact.png --device cpu",
        "generate b --seed 0 -o fast.png --device cpu --precision int8 --plan fast",
    ]:
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, (command, result.output)
    manifest = Bundle("b").manifest
    (fit,), variant = manifest.plans["fast"].fits, manifest.variants["int8"]
    assert (fit.evaluations, fit.matched_by) == (14, None)
    assert fit.psnr >= 45
    assert variant.score.psnr >= 30
    assert variant.share >= 0.9
    assert psnr(Image.open("fast.png"), Image.open("exact.png")) >= 28
