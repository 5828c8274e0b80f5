import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu_check import kernel_trials
from benchmarks.harness.race import Race, Rules
from benchmarks.harness.report import write_report
from benchmarks.harness.workloads import Workload
from benchmarks.subjects import stages
from fewstep.backends.xla.choices import Choice, Chooser
from tests.models import ROOT

WORKLOAD = Workload("test", 64, 1, 1.0)


def rehearse(out, *options):
    """Return the scores of each workload, by contestant."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", out, *options]
    subprocess.run(command, cwd=ROOT, check=True)
    scores = {}
    for score in json.loads((out / "results.json").read_text())["scores"]:
        scores.setdefault(score["row"]["workload"], {})[score["row"]["contestant"]] = score
    return scores


def test_the_rehearsal_runs_every_stage(tmp_path):
    euler, *others = rehearse(tmp_path).values()
    assert euler["fewstep onnxruntime fp16"]["psnr"] >= 45
    assert "fewstep onnxruntime int8" in euler

    planned = {name: score for name, score in euler.items() if name.endswith("plan")}
    assert len(planned) == 4
    for score in planned.values():
        rivals = [euler[name]["row"]["timing"]["seconds"] for name in score["row"]["rivals"]]
        assert score["rival_speedup"] == pytest.approx(min(rivals) / score["row"]["timing"]["seconds"])

    fastest = "fewstep onnxruntime fp8, quarter plan"
    assert euler[fastest]["psnr"] == euler[f"{fastest}, command"]["psnr"] == euler[f"{fastest}, server"]["psnr"]
    assert len(others) == 4
    assert all(each["fewstep onnxruntime fp16"]["speedup"] for each in others)
    assert (tmp_path / "results.md").read_text().count("Frames a second") == 2


@pytest.mark.slow
def test_the_rehearsal_of_one_large_model(tmp_path):
    (scores,) = rehearse(tmp_path, "--model=flux2-klein", "--without=server").values()
    assert scores["fewstep onnxruntime fp16"]["psnr"] >= 45
    assert {"diffusers compiled fp8", "fewstep onnxruntime fp8, command"} < scores.keys()


def try_kernels(_):
    candidates = {"sum": lambda x: x + x, "product": lambda x: 2 * x, "square": lambda x: x * x}
    Chooser(jax.devices("cpu")[0], {})(Choice("doubling", candidates, 0.01), jnp.ones(8))


def test_kernels_are_tried_with_the_other_stages_paused_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    race, paused = Race(60, Rules(tmp_path)), []
    others_paused = race._others_paused
    monkeypatch.setattr(race, "_others_paused", lambda pid: paused.append(pid) or others_paused(pid))
    assert race.run("trial", stages.on_xla, 1, try_kernels)
    assert len(paused) == 1
    rows = [line.split(" | ") for line in write_report(race, "CPU", [], "", tmp_path, "", kernel_trials()).splitlines()]
    assert [(kernel, bool(time)) for _, kernel, time, _ in rows[2:]] == [
        ("sum", True),
        ("product", True),
        ("square", False),
    ]
    assert "its result is" in rows[-1][-1]


def fail_alone(track):
    with track.alone():
        raise MemoryError


def test_a_race_survives_a_stage_that_fails_and_stops_one_that_hangs(tmp_path):
    race = Race(60, Rules(tmp_path))
    assert not race.run("fails", fail_alone)
    assert race.run("works", stages.command, "platform")
    assert "Failed: fails: MemoryError" in write_report(race, "CPU", [WORKLOAD], "", tmp_path, "")

    race = Race(2, Rules(tmp_path))
    assert not race.run("hangs", stages.command, "timeit", "-n1", "import time; time.sleep(600)")
    assert race.outcomes["hangs"].error == "out of time"
