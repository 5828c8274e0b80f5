"""Distillation: its solver against diffusers' schedulers, and whole runs of a few steps."""

import json

import diffusers
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file, save_file

import fewstep
from fewstep.bundle import Bundle
from fewstep.metrics import psnr, relative_error
from fewstep_calibration.distill.adapter import Adapter
from fewstep_calibration.distill.captions import read_captioned
from fewstep_calibration.distill.consistency import consistency_loss
from fewstep_calibration.distill.model import TorchModel
from fewstep_calibration.distill.process import Estimate, Process
from fewstep_calibration.distill.recipe import Recipe
from fewstep_calibration.distill.train import distill
from fewstep_calibration.distill.trainer import Trainer
from fewstep_cli.main import main
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.export import export
from tests.loras import FAMILIES, OPTIONS, PROMPT, diffusers_picture, fresh_pipeline
from tests.reference import reference_pipeline
from tests.single_files import all_in_one

CPU = torch.device("cpu")
SMALL = {"train_steps": 3, "batch": 2, "rank": 2, "teacher_samples": 2, "learning_rate": 0.01, "max_sequence_length": 8}


def small(**changes):
    return Recipe(**SMALL | {"size": (64, 64), "precision": "fp32"} | changes)


def opened(checkpoint, recipe, config=None):
    return TorchModel(Checkpoint(str(checkpoint), prefer_fp16=False, config=config), recipe, CPU)


@pytest.fixture
def pictures(tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (90, 70), colour).save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(f"all {colour}\r\n", encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@given(position=st.integers(2, 50))
def test_a_solver_step_is_ddims(prediction, position):
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", prediction_type=prediction, clip_sample=False)
    scheduler.set_timesteps(50)
    process, start = Process.of(scheduler, 0, None, CPU), torch.tensor([20 * position])
    x, output = torch.randn(2, 1, 4, 2, 2, generator=torch.Generator().manual_seed(position))
    reached = process.at(start - 20).mix(*process.estimate(x, process.at(start), output))
    assert relative_error(reached, scheduler.step(output, int(process.at(start).timestep), x).prev_sample) < 1e-5
    assert torch.equal(process.estimate(x, process.at(start * 0), output).clean, x)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_teacher_is_diffusers_pipeline(models, name, monkeypatch):
    monkeypatch.setattr("fewstep_calibration.distill.model.TEACHER_STEPS", 2)
    model = opened(models.checkpoint(name), small(size=(96, 64), guidance=(3.0, 3.0)))
    pipeline, options = fresh_pipeline(models.checkpoint(name)), {"sigmas": [1.0, 0.5], "max_sequence_length": 8}
    if "unet" in pipeline.components:
        ddim = {"timestep_spacing": "trailing", "set_alpha_to_one": True, "clip_sample": False}
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, **ddim)
        options = {"num_inference_steps": 2}
    generator = torch.Generator().manual_seed(0)
    expected = pipeline(PROMPT, width=96, height=64, guidance_scale=3.0, generator=generator, **options).images[0]
    [made] = model.autoencoder.decode(model.solve(model.encode_prompts([PROMPT]), torch.Generator().manual_seed(0)))
    assert psnr(made, expected) >= 65


@pytest.mark.parametrize(("teacher", "least", "most"), [(True, 20, 44), (False, 0, 0)])
def test_with_a_teacher_half_the_examples_are_the_students_own(models, monkeypatch, teacher, least, most):
    model, inputs = opened(models.checkpoint("tiny"), small(skip=250)), []

    def estimate(x, level, *_):  # a test double, whose pictures are far from any example
        inputs.append((x, level))
        return Estimate(torch.full_like(x, 1000), x)

    monkeypatch.setattr(model, "estimate", estimate)
    clean, condition = torch.zeros(85, *model.latent_shape), model.encode_prompts([""])
    condition = {name: rows.expand(85, *rows.shape[1:]) for name, rows in condition.items()}
    consistency_loss(model, Adapter(model), {}, clean, condition, torch.Generator().manual_seed(0), teacher=teacher)
    x, level = inputs[-1]
    sources = (x.mean((1, 2, 3)) / level.alpha.flatten())[level.alpha.flatten() > 0]  # about 64 are not pure noise
    assert set((sources / 1000).round().tolist()) <= {0, 1}
    assert least <= (sources > 500).sum() <= most


def test_only_the_student_gets_gradients_and_the_teacher_has_no_lora(models):
    model = opened(models.checkpoint("tiny"), small(skip=1000, guidance=(2.0, 2.0)))
    adapter, condition, clean = Adapter(model), model.encode_prompts([PROMPT]), torch.zeros(1, *model.latent_shape)
    generator = torch.Generator().manual_seed(0)
    torch.randint(1, (1,), generator=generator)
    (start, end), x, guidance = model.process.descent(1000, 1, 1), model.noise(1, generator), torch.tensor([2.0])
    # One step covers the whole trajectory, so by the boundary condition the target is the teacher's result.
    target = model.solver_step(x, start, end, condition, guidance)
    with torch.no_grad():
        for weight in adapter.weights.values():
            weight.normal_(std=0.1, generator=generator)
    loss = consistency_loss(model, adapter, {}, clean, condition, torch.Generator().manual_seed(0), teacher=True)
    expected = (model.estimate(x, start, condition, guidance).clean - target).square().mean().sqrt()
    assert loss.item() == pytest.approx(expected.item(), abs=0.001)
    loss.backward()
    assert {id(p) for p in model.denoiser.parameters() if p.grad is not None} == set(map(id, adapter.weights.values()))


@pytest.mark.parametrize(("name", "precision"), list(zip(FAMILIES, ["fp16", "fp32", "bf16", "bf16"], strict=True)))
def test_diffusers_and_fewstep_read_the_result(models, name, precision, pictures, tmp_path):
    checkpoint, path = models.checkpoint(name), tmp_path / "lcm.safetensors"
    recipe = small(precision=precision, guidance=(2.0, 6.0), train_steps=2)
    settings = distill(checkpoint, path, recipe, pictures=pictures, gradient_checkpointing=True)
    assert sorted(file.name for file in (tmp_path / "lcm.training").glob("[!.]*")) == ["recipe.json", "step-000002.png"]
    plain = Bundle(models.bundle(name)).manifest.defaults
    own = {"sampler": plain.sampler, "schedule": plain.schedule, "guidance_scale": plain.guidance_scale}
    made = export(checkpoint, tmp_path / "bundle", precision="fp32", loras={path: 1})
    assert {name: getattr(made.manifest.defaults, name) for name in settings} == settings
    expected = diffusers_picture(checkpoint, {path: 1})
    assert psnr(expected, diffusers_picture(checkpoint, {})) < 55
    with fewstep.load(tmp_path / "bundle", device="cpu") as pipeline:
        assert psnr(pipeline.generate(PROMPT, seed=0, **OPTIONS, **own).images[0], expected) >= 65


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_a_gpu(models, precision, tmp_path):
    distill(models.checkpoint("tiny"), tmp_path / "lcm.safetensors", small(precision=precision, ema=0.9))
    ups = [array for key, array in load_file(tmp_path / "lcm.safetensors").items() if "lora_B" in key]
    assert 0 < max(np.abs(up).max() for up in ups) < 1


def test_an_interrupted_run_resumes_to_the_same_lora(models, tmp_path, monkeypatch):
    checkpoint, recipe, step, taken = models.checkpoint("tiny"), small(ema=0.5, accumulate=2), Trainer.step, []

    def interrupted_once(trainer, dataset):
        taken.append(trainer.steps_done)
        if len(taken) == 3:
            raise KeyboardInterrupt
        return step(trainer, dataset)

    distill(checkpoint, tmp_path / "whole.safetensors", recipe)
    monkeypatch.setattr(Trainer, "step", interrupted_once)
    path = tmp_path / "resumed.safetensors"
    with pytest.raises(KeyboardInterrupt):
        distill(checkpoint, path, recipe, save_every=2)
    assert not path.exists()
    with pytest.raises(fewstep.FewstepError, match=r"whose ema is 0\.5, not 0\.0"):
        distill(checkpoint, path, small(accumulate=2))
    (left_by_a_kill := tmp_path / "resumed.training" / ".fewstep-partial-0.safetensors").touch()
    distill(checkpoint, path, recipe)
    assert not left_by_a_kill.exists()
    assert taken == [0, 1, 2, 2]
    np.testing.assert_equal(load_file(path), load_file(tmp_path / "whole.safetensors"))


def test_the_fp16_loss_scale_is_resumed_too_and_a_failed_save_is_explained(models, tmp_path):
    model = opened(models.checkpoint("tiny"), small(precision="fp16"))
    adapter, accelerator = Adapter(model), Accelerator(mixed_precision="no")
    saved, resumed = (Trainer(model, adapter, accelerator, teacher=True) for _ in range(2))
    saved._scaler.load_state_dict(saved._scaler.state_dict() | {"scale": 512.0, "_growth_tracker": 7})
    saved.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert resumed._scaler.state_dict() == saved._scaler.state_dict()
    with pytest.raises(fewstep.FewstepError, match="Check the path and the disk"):
        saved.save(tmp_path / "gone" / "state")


def test_fine_tuning_goes_on_from_a_lora_without_the_teacher(models, pictures, tmp_path, monkeypatch):
    checkpoint, first, second = models.checkpoint("tiny"), tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    distill(checkpoint, first, small(), pictures=pictures)
    monkeypatch.delattr(TorchModel, "solver_step")
    distill(checkpoint, second, small(learning_rate=1e-4, rank=5, seed=1), pictures=pictures, fine_tune=first)
    before, after = load_file(first), load_file(second)
    assert before.keys() == after.keys()
    assert 0 < max(np.abs(after[key] - before[key]).max() for key in before) < 1e-3


def test_a_single_file_is_its_folders_model(models, tmp_path):
    folder, path = models.checkpoint("tiny:sd15"), tmp_path / "model.safetensors"
    save_file(all_in_one(folder) | {"v_pred": np.zeros(0)}, path)
    model = opened(path, small(), config=folder)
    torch.testing.assert_close(model.denoiser.state_dict(), reference_pipeline(folder).unet.state_dict())
    assert model.process.prediction == "v_prediction"


def test_captions(pictures):
    (pictures / "metadata.jsonl").write_text(json.dumps({"file_name": "red.png", "text": "crimson"}) + "\n\n")
    (pictures / "._red.png").touch()
    assert [example.prompt for example in read_captioned(pictures)] == ["all blue", "all green", "crimson"]
    (pictures / "blue.txt").unlink()
    with pytest.raises(fewstep.RequestError, match=r"blue\.png has no caption"):
        read_captioned(pictures)


def test_no_captioned_file_is_dropped(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("a.GIF", "a.npz", "b.jfif", "notes.md", "train/c.png"):
        (tmp_path / name).touch()
    texts = {"a.txt": "one", "b.caption": "two", "train/metadata.csv": 'file_name,caption\nc.png,"three, four"'}
    for name, text in (texts | {"d.txt": "five"}).items():
        (tmp_path / name).write_text(text)
    assert [example.prompt for example in read_captioned(tmp_path)] == ["one", "two", "three, four"]
    (tmp_path / "d.heic").touch()
    with pytest.raises(fewstep.RequestError, match=r"d\.heic has a caption.*Convert it"):
        read_captioned(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("new.safetensors --skip 0", "skip is 0"),
        ("new.safetensors --learning-rate nan", "rate is nan"),
        ("new.safetensors --guidance 0", "guidance is 0.0; it must be a number from 1"),
        ("new.safetensors --guidance 3:x", "Invalid value"),
        ("new.safetensors --size 70", "multiples of 16"),
        ("new.safetensors --fine-tune old.safetensors", "--pictures"),
        ("new.safetensors --pictures nowhere", "not a folder with pictures"),
        ("new.safetensors --embed-guidance", "needs a range"),
        ("new.safetensors --embed-guidance --guidance 2:8 --save-unet unet", "for SD 1.5 and SDXL"),
        ("new.safetensors --embed-guidance --guidance 2:8 --pictures . --fine-tune old.safetensors", "no teacher"),
        ("new.pt", "must end in .safetensors"),
        ("old.safetensors", "already exists"),
        ("mine.safetensors", "is not from `fewstep distill`"),
    ],
)
def test_refusals(models, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.training").mkdir()
    for name in ("old.safetensors", "mine.training/notes.txt"):
        (tmp_path / name).touch()
    result = CliRunner().invoke(main, ["distill", str(models.checkpoint("tiny")), *arguments.split()])
    assert result.exit_code in (1, 2)
    assert message in result.output
