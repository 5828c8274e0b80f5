"""Pruned and inpainting UNets, against diffusers."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import fewstep
from benchmarks.models.random_weights import write_random_model
from fewstep.bundle import Bundle
from fewstep.metrics import psnr
from fewstep_calibration.verify import verify
from fewstep_export.export import export
from tests import single_files
from tests.reference import reference_picture

PROMPT, SMALL = "a red circle", {"width": 64, "height": 64, "seed": 1, "num_inference_steps": 2}
SSD_1B = {
    "transformer_layers_per_block": [[1], [1, 2], [2, 1]],
    "reverse_transformer_layers_per_block": [[1, 1, 3], [2, 1, 1], 1],
    "layers_per_block": 2,
    "mid_block_type": "UNetMidBlock2D",
}
NO_MIDDLE = {
    "block_out_channels": [32, 32, 64],
    "down_block_types": ["CrossAttnDownBlock2D"] * 3,
    "up_block_types": ["CrossAttnUpBlock2D"] * 3,
    "mid_block_type": None,
    "layers_per_block": [1, 2, 1],
    "only_cross_attention": [True, False, False],
}


def picture_of(bundle, **options):
    with fewstep.load(bundle.root, device="cpu") as pipeline:
        return pipeline.generate(PROMPT, **SMALL | options).images[0]


@pytest.mark.parametrize(
    ("family", "unet"),
    [("lcm-sdxl", SSD_1B), ("sd15", NO_MIDDLE), ("sdxl", {"transformer_layers_per_block": [0, 1, 2]})],
)
def test_pruned_unets(tmp_path, family, unet):
    model = write_random_model(family, tmp_path / "model", tiny=True, changes={"unet": unet})
    picture = picture_of(export(model, tmp_path / "bundle", precision="fp32"))
    assert psnr(picture, reference_picture(model, PROMPT, **SMALL)) >= 70


def test_a_pruned_unet_in_a_single_file(tmp_path):
    model = write_random_model("sdxl", tmp_path / "model", tiny=True, changes={"unet": SSD_1B})
    save_file(single_files.all_in_one(model), file := tmp_path / "ssd.safetensors")
    from_file, from_folder = export(file, tmp_path / "file", config=model), export(model, tmp_path / "folder")
    assert from_file.graphs()["denoiser"] == from_folder.graphs()["denoiser"]


PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)).resize((96, 64))
MASK = np.pad(np.full((27, 45), 255, np.uint8), [(13, 24), (30, 21)])  # its edges cross the latent's cells


@pytest.fixture(params=["sd15", "sdxl"])
def inpainting(models, request):
    """A checkpoint of nine channels, and its bundle."""

    def write(path):
        write_random_model(request.param, path / "model", tiny=True, changes={"unet": {"in_channels": 9}})
        index = path / "model" / "model_index.json"
        index.write_text(index.read_text().replace('Pipeline"', 'InpaintPipeline", "_diffusers_version": "0.30.0"'))
        export(path / "model", path / "bundle", precision="fp32")

    folder = models.once(f"inpainting-{request.param}", write)
    return folder / "model", folder / "bundle"


def test_an_inpainting_network(inpainting):
    model, bundle = inpainting
    with fewstep.load(bundle, device="cpu") as pipeline:
        for more in [{"sampler": "euler_ancestral"}, {"strength": 0.7, "guidance_scale": 1, "vae_tiling": True}]:
            options = SMALL | {"width": 96, "num_inference_steps": 3, "image": PHOTO} | more
            options["mask_image"] = Image.fromarray(MASK)
            expected = np.where(MASK[..., None], reference_picture(model, PROMPT, **options), PHOTO)
            assert psnr(pipeline.generate(PROMPT, **options).images[0], expected) >= 70


def test_with_no_mask_an_inpainting_network_repaints_everything(inpainting):
    model, bundle = inpainting
    (check,) = verify(bundle, reference=model, settings={"num_inference_steps": 2}, pictures=1, device="cpu").checks
    assert check.quality.psnr >= 70
    with fewstep.load(bundle, device="cpu") as pipeline:
        options = {"image": PHOTO, "strength": 0.5, "seed": 1, "num_inference_steps": 2}
        pictures = [pipeline.generate(PROMPT, mask_image=mask, **options).images[0] for mask in (None, MASK | 255)]
    assert np.array_equal(*pictures)


@pytest.mark.slow
def test_a_pruned_inpainting_network_with_latent_statistics_builds(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from fewstep_export.engines.build import build

    changes = {"unet": SSD_1B | {"in_channels": 9}, "vae": {"latents_mean": [1, 2, 3, 4], "latents_std": [4, 3, 2, 1]}}
    bundle = export(write_random_model("sdxl", tmp_path / "model", tiny=True, changes=changes), tmp_path / "bundle")
    build(bundle.root, gpu="sm89", check=False)
    built = {engine.graph_digest for engine in Bundle(bundle.root).manifest.engines}
    assert built == {graph.digest for graph in bundle.graphs().values()}
