import json
import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from PIL import Image

import fewstep
from fewstep_cli.main import main

QUICK = ["--steps", "2", "--max-sequence-length", "8", "--device", "cpu"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_every_command_and_option_has_help(run):
    for name in main.list_commands(None):
        assert run(name, "--help").exit_code == 0
        assert all(option.help for option in main.get_command(None, name).params if option.param_type_name == "option")


def test_export_and_generate_give_the_librarys_picture(run, models):
    assert run("export", models.checkpoint("tiny"), "b", "--size", "48x32", "--guidance", "3").exit_code == 0
    report = json.loads(run("generate", "b", "a fox", "-o", "out/fox.png", "--seed", 5, "--json", *QUICK).stdout)
    with fewstep.load("b", device="cpu") as pipeline, Image.open("out/fox.png") as saved:
        expected = pipeline.generate("a fox", seed=5, num_inference_steps=2, max_sequence_length=8).images[0]
        assert saved.size == (48, 32)
        assert saved.tobytes() == expected.tobytes()
        assert json.loads(saved.text["fewstep"])["settings"] == report["settings"][0]


def test_pictures_never_replace_other_files(run, models, tmp_path):
    bundle = models.bundle("tiny")
    Image.new("RGB", (1, 1)).save("photo.png")
    assert "--overwrite" in run("generate", bundle, "a", "-o", "photo.png", *QUICK).stderr
    for arguments in (["-n", 2], [], ["-o", "x.jpg", "-n", 2], ["-o", "fewstep-1.png"]):
        assert run("generate", bundle, "a", *arguments, *QUICK).exit_code == 0
    names = {"photo.png", "fewstep-1.png", "fewstep-2.png", "fewstep-3.png", "x-1.jpg", "x-2.jpg"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert Image.open("photo.png").size == (1, 1)


def test_a_truncated_prompt_is_reported(run, models):
    assert "t5, which left out 'ghij'" in run("generate", models.bundle("tiny"), "abcdefghij", *QUICK).stderr


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("tiny", "--size 64x64 --steps 28 --guidance 7 --sampler euler --max-sequence-length 256"),
        ("tiny:ddpm-cifar10", "--size 16x16 --steps 1000 --sampler ddpm --clip-sample"),
    ],
)
def test_inspect_gives_the_defaults_that_matter_as_options(run, models, model, expected):
    assert f"Defaults: {expected}" in run("inspect", models.bundle(model)).stdout.splitlines()


def test_inspect_gives_a_pixel_models_one_size(run, models):
    assert re.search(r"onnxruntime .* 16x16\n", run("inspect", models.bundle("tiny:ddpm-cifar10")).stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--size", "70x64"], "Try 64 or 80"),
        (["--guidance", "nan"], "--guidance is nan; it must be a number from 0 to 100"),
        (["--device", "gpu"], "--device is 'gpu'"),
        (["-n", "0"], "--count is 0"),
        (["--seed", "-1"], "--seed is -1"),
        (["--plan", "a guidance_scale b"], "--plan is 'a guidance_scale b'"),
        (["--sigmas", "1,0.5", "--steps", "3"], "--steps is 3; the sigmas make 2"),
        (["--sigmas", "1,x"], "as in 1,0.6,0.3"),
        (["-o", f"{os.devnull}/fox.png"], f"{os.devnull} is not a folder"),
        (["-o", "fox.txt"], ".png"),
        (["--precision", "fp8"], "fewstep calibrate"),
    ],
)
def test_a_mistake_is_one_clear_error(run, models, arguments, message):
    result = run("generate", models.bundle("tiny"), "a", *arguments)
    assert result.exit_code != 0
    assert message in result.stderr.splitlines()[-1]


def test_bench_reports_a_mistake_once(run, models):
    assert run("bench", models.bundle("tiny"), "--batch", 0).stderr.startswith("Error: --batch is 0;")


def test_odd_file_names_are_printed_in_any_encoding(models, tmp_path):
    name = os.fsdecode(b"caf\xe9 ") + "猫.png"
    arguments = ["generate", str(models.bundle("tiny")), "a", "-o", str(tmp_path / name), *QUICK]
    assert "caf\\udce9 \\u732b.png" in CliRunner("latin-1").invoke(main, arguments, catch_exceptions=False).stdout
    printed = CliRunner("latin-1").invoke(main, [*arguments, "--json"], catch_exceptions=False).stdout
    assert json.loads(printed)["files"] == [str(tmp_path / name)]


def test_a_picture_is_made_with_the_standard_streams_closed(models, tmp_path):
    command = [sys.executable, "-m", "fewstep_cli", "generate", models.bundle("tiny"), "a", *QUICK]
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command], cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "fewstep-1.png").size == (64, 64)


def test_a_picture_that_is_replaced_keeps_its_permissions_and_links(run, models, tmp_path):
    picture, link = tmp_path / "private.png", tmp_path / "link.png"
    run("generate", models.bundle("tiny"), "a", "-o", picture, *QUICK)
    picture.chmod(0o600)
    link.symlink_to(picture)
    run("generate", models.bundle("tiny"), "second", "-o", link, *QUICK)
    assert (link.is_symlink(), picture.stat().st_mode & 0o777) == (True, 0o600)
    assert "second" in Image.open(picture).info["fewstep"]


def test_bench_measures_what_runs_and_fails_on_what_was_asked_for(run, models):
    result = run(
        "bench", models.bundle("tiny"), "--backend", "onnxruntime", "--runs", 2, "--batch", 2, "--json", *QUICK
    )
    (row,) = json.loads(result.stdout)["measurements"]
    assert (row["backend"], row["precision"], row["evaluations"], row["batch"]) == ("onnxruntime", "fp32", 4, 2)
    assert set(row["timing"]["stages"]) == {"encode", "condition", "denoise", "decode"}
    assert row["cold_start"] > row["timing"]["seconds"] > 0

    result = run(
        "bench", models.bundle("tiny"), "--backend", "onnxruntime", "--backend", "tensorrt", "--runs", 1, *QUICK
    )
    assert result.exit_code == 1
    assert "onnxruntime  fp32" in result.stdout
    assert "Could not measure tensorrt" in result.stderr


def test_a_run_that_is_stopped_keeps_its_finished_batches(models, tmp_path, monkeypatch):
    render, batches = fewstep.Pipeline.render, []

    def stopped_at_the_second(self, pictures, **options):
        batches.append(pictures)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return render(self, pictures, **options)

    monkeypatch.setattr(fewstep.Pipeline, "render", stopped_at_the_second)
    arguments = [models.bundle("tiny"), "a", "-n", 20, "--steps", 1, "--size", 32, "-o", tmp_path / "out.png"]
    result = CliRunner().invoke(main, ["generate", *map(str, arguments)])
    assert result.exit_code == 1
    assert {path.name for path in tmp_path.iterdir()} == {f"out-{at}.png" for at in range(1, 17)}
    assert result.stdout.count("Wrote") == 16
