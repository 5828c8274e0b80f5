"""Students that take the guidance scale as an input."""

import diffusers
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fewstep
from fewstep.metrics import psnr
from fewstep_calibration.distill.adapter import Adapter
from fewstep_calibration.distill.train import _describe, distill
from fewstep_calibration.distill.trainer import Trainer
from fewstep_export.export import export
from tests.calibration.test_distill import opened, small
from tests.loras import OPTIONS, PROMPT, fresh_pipeline, with_room
from tests.marks import slow

RECIPE = small(guidance=(2.0, 8.0), embed_guidance=True, train_steps=2, learning_rate=0.02)


def test_the_embedding_starts_with_no_effect_and_the_teacher_never_has_it(models):
    model = opened(models.checkpoint("tiny"), RECIPE)
    adapter, condition = Adapter(model), model.encode_prompts([PROMPT])
    x, level = model.noise(1, torch.Generator().manual_seed(0)), model.process.at(torch.tensor([700]))

    def at(scale):
        return model.estimate(x, level, condition, torch.tensor([scale])).clean

    teacher = at(2.0)
    assert torch.equal(at(8.0), teacher)
    torch.nn.init.normal_(model.embedding.weight, std=0.02, generator=torch.Generator().manual_seed(0))
    assert (at(5.01) - at(5.0)).norm() < 0.02 * (at(8.0) - at(2.0)).norm()
    with adapter.disabled():
        assert torch.equal(at(8.0), teacher)


def test_sd3s_bundle_is_the_student_that_was_trained(models, tmp_path):
    checkpoint, path = models.checkpoint("tiny"), tmp_path / "lcm.safetensors"
    model = opened(checkpoint, RECIPE)
    adapter, generator = Adapter(model), torch.Generator().manual_seed(0)
    for weight in adapter.weights.values():
        weight.data = (0.05 * torch.randn(weight.shape, generator=generator)).half().float()
    model.embedding.weight.data *= model.embedding._slow  # training leaves the others at zero
    adapter.save(path, _describe(model))
    bundle = export(checkpoint, tmp_path / "bundle", precision="fp32", loras={path: 1})
    assert bundle.manifest.guidance == "embedded"
    with fewstep.load(bundle.root, device="cpu") as pipeline:
        options = OPTIONS | {"num_inference_steps": 1, "max_sequence_length": 8}
        made = [pipeline.generate(PROMPT, seed=0, guidance_scale=scale, **options).images[0] for scale in (2, 8)]
    x, level = model.noise(1, torch.Generator().manual_seed(0)), model.process.at(torch.tensor([1000]))
    for picture, scale in zip(made, (2.0, 8.0), strict=True):
        clean = model.estimate(x, level, model.encode_prompts([PROMPT]), torch.tensor([scale])).clean
        assert psnr(picture, model.autoencoder.decode(clean)[0]) >= 70
    assert psnr(*made) < 55

    with (
        fewstep.load(with_room(models, "tiny"), device="cpu") as pipeline,
        pytest.raises(fewstep.CheckpointError, match=r"cond_proj.*Merge it with `fewstep export --lora`"),
    ):
        pipeline.loras.add("lcm", path)
    with pytest.raises(fewstep.CheckpointError, match="no such layer"):
        export(models.checkpoint("tiny:flux-dev"), tmp_path / "other", loras={path: 1})


@pytest.mark.parametrize(
    ("name", "kind"), [("tiny:sd15", "LatentConsistencyModelPipeline"), slow("tiny:sdxl", "StableDiffusionXLPipeline")]
)
def test_diffusers_runs_the_saved_unet(models, name, kind, tmp_path, monkeypatch):
    checkpoint, path = models.checkpoint(name), tmp_path / "lcm.safetensors"
    distill(checkpoint, path, RECIPE)
    moved = {name: np.abs(weight) for name, weight in load_file(path).items() if "lora_A" not in name}
    projection = moved.pop("unet.time_embedding.cond_proj.diff")
    slower = projection.max() / max(weight.max() for weight in moved.values())
    assert slower == pytest.approx(projection.any(0).sum() ** -0.5, rel=0.1)
    monkeypatch.delattr(Trainer, "step")  # asked for afterwards, it takes no more training
    distill(checkpoint, path, RECIPE, save_unet=tmp_path / "unet")
    with pytest.raises(fewstep.FewstepError, match="already exists"):
        distill(checkpoint, path, small(guidance=(1.0, 3.0), embed_guidance=True), save_unet=tmp_path / "other")

    base, unet = fresh_pipeline(checkpoint), diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "unet")
    parts = base.components | {"unet": unet, "scheduler": diffusers.LCMScheduler.from_config(base.scheduler.config)}
    theirs, options = getattr(diffusers, kind)(**parts), OPTIONS | {"guidance_scale": 3.3}
    expected = theirs(PROMPT, generator=torch.Generator().manual_seed(0), **options).images[0]
    for at, source in enumerate([{"components": {"unet": tmp_path / "unet"}}, {"loras": {path: 1}}]):
        with fewstep.load(export(checkpoint, tmp_path / str(at), precision="fp32", **source).root) as pipeline:
            assert psnr(pipeline.generate(PROMPT, seed=0, **options).images[0], expected) >= 70
            assert psnr(pipeline.generate(PROMPT, seed=0, **OPTIONS, guidance_scale=8).images[0], expected) < 55


def test_a_model_with_one_pass_has_nothing_to_embed(models, tmp_path):
    with pytest.raises(fewstep.RequestError, match="makes none"):
        distill(models.checkpoint("tiny:flux-dev"), tmp_path / "lcm.safetensors", RECIPE)
