import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

import fewstep
from fewstep_calibration import bench
from fewstep_cli.main import main

QUICK = ["--steps", "4", "--max-sequence-length", "8", "--pictures", "4", "--quick", "--device", "cpu"]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_a_plan_is_made_and_then_selected_by_name(bundle_copy, tmp_path):
    prompts, picture = tmp_path / "prompts.txt", tmp_path / "fox.png"
    prompts.write_bytes("\ufeffa fox\r\n\r\n一只猫\r\n".encode())
    options = ["--prompts", prompts, "--size", "48x32", "--size", "32", "--name", "half", "--json"]
    report = json.loads(run("tune", bundle_copy, *options, *QUICK).stdout)
    assert (report["evaluations"], list(report["groups"])[:2]) == (4, ["32x32", "48x32"])
    assert Path(report["page"]).is_file()

    assert run("generate", bundle_copy, "a fox", "--plan", "half", "-o", picture, "--device", "cpu").exit_code == 0
    with Image.open(picture) as saved:
        assert (saved.size, json.loads(saved.text["fewstep"])["settings"]["plan"]) == ((48, 32), "half")
    refused = run("generate", bundle_copy, "a fox", "--plan", "half", "--guidance", 2)
    assert refused.exit_code == 1
    assert "--guidance is 2.0, and plan 'half' covers only 3 to 10" in refused.stderr


def test_the_summary_says_how_to_use_the_plan(bundle_copy):
    ranges = ["--guidance", "3:9", "--size", "32:48x64", "--steps", 3]
    printed = run("tune", bundle_copy, "--negative", "blurry", *QUICK, *ranges).stdout
    assert "It covers 4, 3 steps; guidance 3 to 9; 32x32 to 48x64." in printed
    assert re.search(r"fast +3 +3 of 6 .* 3 to 9 +32x32 to 48x64", run("inspect", bundle_copy).stdout)
    assert "4 of 8 evaluations" in printed
    assert "--plan fast" in printed


def test_bench_says_why_it_skips_a_plan_that_does_not_cover_the_settings(bundle_copy, monkeypatch):
    monkeypatch.setattr(bench, "measure", lambda *request: bench._measure(*request, 0))
    run("tune", bundle_copy, "--size", 32, *QUICK)
    options = ["--size=48", "--steps=4", "--max-sequence-length=8", "--runs=1", "--backend=onnxruntime", "--device=cpu"]
    report = json.loads(run("bench", bundle_copy, "--json", *options).stdout)
    assert [row["plan"] for row in report["measurements"]] == [None]
    assert "covers only 32x32" in report["skipped"]["onnxruntime fp32 fast"]


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--size", "64x32:48x48", "Give the smaller size first"),
        *(("--size", value, "is not a size") for value in ("32:", "32:48:64", "32-64")),
        *(("--guidance", value, "as in 7 or 3:9") for value in ("3:", "3-9", "3:5:9")),
        ("--guidance", "1:4.5", "--guidance is 1:4.5;"),
        ("--guidance", "9:3", "the least scale and then the greatest"),
    ],
)
def test_a_bad_range_is_explained(models, option, value, message):
    result = run("tune", models.bundle("tiny"), option, value)
    assert result.exit_code
    assert message in result.stderr


def test_a_pipeline_keeps_a_plan_that_it_has_read(bundle_copy):
    run("tune", bundle_copy, "--size", 32, *QUICK)
    with fewstep.load(bundle_copy, plan="fast", device="cpu") as pipeline:
        before = pipeline.generate("a", seed=0).images
        bundle_copy.rename(bundle_copy.with_name("retired"))
        assert pipeline.generate("a", seed=0).images == before
