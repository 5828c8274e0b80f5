"""`--lora` on the commands that measure a bundle."""

import json
import shutil

import pytest
from click.testing import CliRunner

from fewstep_calibration.tune import tune
from fewstep_cli.main import main
from tests import loras


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    """It holds two LoRAs, and a bundle whose plan covers `ink` up to 0.8."""
    folder = tmp_path_factory.mktemp("loras")
    bundle = shutil.copytree(loras.with_room(models, "tiny"), folder / "bundle")
    for seed, name in enumerate(["ink", "other"]):
        loras.write_with_diffusers(models.checkpoint("tiny"), folder / name, seed=seed)
    settings = {"max_sequence_length": 8, "loras": {"ink": 0.8}}
    covers = {"steps": [4], "guidance": (3, 3), "sizes": [(32, 32)], "loras": {"ink": folder / "ink"}}
    tune(bundle, settings=settings, pictures=4, quick=True, device="cpu", **covers)
    return folder


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda command: CliRunner().invoke(main, f"{command} --device cpu --json".split(), catch_exceptions=False)


def test_verify_applies_it_to_both_sides(run):
    def score(option):
        (check,) = json.loads(run(f"verify bundle --pictures 2 {option}").stdout)["checks"]
        assert not check["faults"]
        return check["quality"]["psnr"]

    assert score("--lora ink:0.8") != score("--lora ink:0") == score("")


@pytest.mark.parametrize(
    ("lora", "message"),
    [("ink:0.9", "does not cover the loras"), ("other:0.5", "does not cover the loras"), ("absent", "Check the path")],
)
def test_verify_says_why_it_cannot_use_one(run, lora, message):
    result = run(f"verify bundle --lora {lora}")
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(("lora", "plans"), [("ink:0.5", [None, "fast"]), ("other:0.5", [None])])
def test_bench_times_only_the_plans_that_cover_it(run, lora, plans):
    found = json.loads(run(f"bench bundle --backend onnxruntime --runs 1 --size 32 --steps 4 --lora {lora}").stdout)
    assert [row["plan"] for row in found["measurements"]] == plans
    assert ["not tuned with" in reason for reason in found["skipped"].values()] == [True] * (2 - len(plans))
