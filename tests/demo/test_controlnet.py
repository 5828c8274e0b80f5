"""The committed ControlNet, on outlines that it was not trained on, and the manual's page about it."""

import pytest
from click.testing import CliRunner

import fewstep
from demo.evaluate import CONTROLNET, placed_share
from demo.outlines import in_outlines
from demo.shapes import draw, shuffled_prompts
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.marks import slow
from tests.models import DEMO, ROOT
from tests.test_docs import blocks, commands

PROMPTS = shuffled_prompts()[:8]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    options = {"controlnets": {"outline": CONTROLNET}, "defaults": {"max_sequence_length": 16}}
    return export(DEMO, tmp_path_factory.mktemp("outlined"), **options).root


@pytest.mark.parametrize("backend", ["onnxruntime", slow("xla")])
def test_shapes_are_painted_in_their_outlines(bundle, backend):
    with fewstep.load(bundle, backend=backend, device="cpu") as pipeline:
        assert placed_share(pipeline, PROMPTS, num_inference_steps=12) >= 0.9


def test_the_check_passes_the_drawing_of_its_own_seed_alone():
    assert all(all(in_outlines(draw(prompt, seed), prompt, seed)) for seed, prompt in enumerate(PROMPTS))
    assert not any(any(in_outlines(draw(prompt, seed + 1), prompt, seed)) for seed, prompt in enumerate(PROMPTS))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").symlink_to(ROOT / "demo")
    for arguments in commands(page := ROOT / "docs" / "control.md")[:2]:
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    for example in blocks(page, "python"):
        exec(example, {})
    assert (tmp_path / "a.png").exists()
