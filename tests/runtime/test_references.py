"""Editing from reference pictures, in FLUX.2-klein and FLUX.1 Kontext, against diffusers in fp32."""

from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from diffusers import Flux2KleinInpaintPipeline
from diffusers.pipelines.flux import pipeline_flux_kontext
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fewstep
from fewstep.bundle import Bundle
from fewstep.metrics import psnr
from fewstep.request.references import reference_size
from fewstep_cli.main import main
from fewstep_export import families
from fewstep_export.export import export
from tests.reference import reference_picture, reference_pipeline

KLEIN, KONTEXT = "tiny:flux2-klein", "tiny:flux-kontext"
PROMPT, QUICK = "make it blue", {"num_inference_steps": 2, "max_sequence_length": 32, "seed": 5}
# Kontext brings every reference to a megapixel, which takes too long here.
SMALL_SIZES = [(48, 80), (64, 64), (80, 48)]


def photo(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def klein(models):
    with fewstep.load(models.bundle(KLEIN), device="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def kontext(models, tmp_path_factory):
    with mock.patch.dict(families.kontext.__globals__, KONTEXT_SIZES=SMALL_SIZES):
        bundle = export(models.checkpoint(KONTEXT), tmp_path_factory.mktemp("kontext") / "bundle", precision="fp32")
    with (
        fewstep.load(bundle.root, device="cpu") as pipeline,
        mock.patch.object(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", SMALL_SIZES),
    ):
        yield pipeline


@pytest.mark.parametrize(
    "options", [{"image": photo(100, 70)}, {"image": [photo(64, 80), photo(99, 64)], "width": 48, "height": 32}]
)
def test_klein(models, klein, options):
    result = klein.generate(PROMPT, **QUICK, **options)
    assert psnr(result.images[0], reference_picture(models.checkpoint(KLEIN), PROMPT, **QUICK, **options)) >= 70
    assert klein.generate(**vars(result.settings[0])).images[0].tobytes() == result.images[0].tobytes()


@pytest.mark.parametrize("options", [{"width": 80, "height": 48}, {"image": photo(100, 70)}])
def test_kontext(models, kontext, options):
    size = {"width": 80, "height": 48, "max_area": 80 * 48}
    expected = reference_picture(models.checkpoint(KONTEXT), PROMPT, **QUICK, **options | size)
    assert psnr(kontext.generate(PROMPT, **QUICK, **options).images[0], expected) >= 70


def test_kontext_takes_an_image_for_each_prompt(kontext):
    result = kontext.generate(["a", "b"], image=[photo(64, 64), photo(70, 72)], **QUICK)
    assert psnr(result.images[1], kontext.generate("b", image=photo(70, 72), **QUICK | {"seed": 6}).images[0]) >= 70


def test_each_edited_image_is_its_own_reference(klein):
    images = [photo(32, 32), photo(32, 32).rotate(90)]
    for picture, image in zip(klein.prepare(PROMPT, image=images, strength=0.5), images, strict=True):
        np.testing.assert_array_equal(picture.reference_images[0].array, image)


def test_a_list_of_lists_gives_each_prompt_its_references(klein):
    references = [[photo(32, 32), photo(48, 32)], [photo(33, 32), photo(49, 32)]]
    result = klein.generate(["a", "b"], reference_images=references, **QUICK)
    alone = klein.generate("b", reference_images=references[1], **QUICK | {"seed": 6})
    assert psnr(result.images[1], alone.images[0]) >= 70


def test_references_count_toward_the_pixels_of_a_batch(klein):
    (picture,) = klein.prepare(PROMPT, image=[Image.new("RGB", (1024, 512))] * 2, width=512, height=512)
    assert klein.batch_size(picture) == 3


def test_a_mask_repaints_a_picture_that_the_model_also_reads(kontext):
    image, mask = photo(70, 40), np.zeros((40, 70), bool)
    mask[:, :30] = True
    result = kontext.generate(PROMPT, image=image, mask_image=mask, **QUICK)
    (reference,) = result.settings[0].reference_images
    np.testing.assert_array_equal(reference.array[:40, :70], image)
    np.testing.assert_array_equal(np.asarray(result.images[0])[~mask], np.asarray(image)[~mask])
    assert kontext.generate(**vars(result.settings[0])).images[0].tobytes() == result.images[0].tobytes()


def test_klein_inpaints(models, klein):
    image, mask = photo(96, 64), Image.fromarray(np.arange(96) < np.full((64, 1), 48)).convert("L")
    options = {
        "prompt": PROMPT,
        "image": image,
        "mask_image": mask,
        "num_inference_steps": 4,
        "max_sequence_length": 32,
    }
    theirs = Flux2KleinInpaintPipeline(**reference_pipeline(models.checkpoint(KLEIN)).components, is_distilled=True)
    expected = np.asarray(theirs(**options, guidance_scale=1, generator=torch.manual_seed(1)).images[0])
    assert psnr(np.asarray(klein.generate(**options, seed=1).images[0])[:, :48], expected[:, :48]) >= 70


@given(width=st.integers(64, 8000), height=st.integers(64, 8000))
def test_kleins_references_are_whole_patches_within_a_megapixel(klein, width, height):
    across, down = reference_size(klein.bundle.manifest.editing.references, 16, width, height)
    scale = min(1, 1024 / (width * height) ** 0.5)
    assert across % 16 == down % 16 == 0
    assert -1e-6 < width * scale - across < 16.001
    assert -1e-6 < height * scale - down < 16.001


def test_kontexts_sizes_are_diffusers(models):
    from diffusers.pipelines.flux.pipeline_flux_kontext_inpaint import PREFERRED_KONTEXT_RESOLUTIONS

    assert list(Bundle(models.bundle(KONTEXT)).manifest.editing.references.sizes) == PREFERRED_KONTEXT_RESOLUTIONS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": [photo(32, 32)] * 5}, "^image has 5 pictures, and this model reads 4"),
        ({"reference_images": [photo(32, 32), "no such file"]}, "^reference_images .*cannot be read"),
        ({"image": photo(200, 9)}, "^image is read at 192x0"),
        ({"reference_images": [[photo(32, 32)], [photo(32, 32)] * 2]}, "^reference_images differs in number"),
        ({"image": np.zeros((1, 128, 4, 4), np.float32)}, "^image has latents"),
        ({"image": Image.new("RGB", (3000, 3000)), "strength": 0.5}, "^image is over 4,194,304 pixels"),
    ],
)
def test_refusals(klein, options, message):
    with pytest.raises(fewstep.RequestError, match=message):
        klein.prepare(PROMPT, **options)


def test_other_models_refuse_references(models):
    with (
        fewstep.load(models.bundle("tiny"), device="cpu") as pipeline,
        pytest.raises(fewstep.RequestError, match="klein"),
    ):
        pipeline.prepare(PROMPT, reference_images=photo(32, 32))


def test_the_command(klein, tmp_path):
    pictures, arguments = [photo(32, 48), photo(64, 32)], ["--steps=2", "--max-sequence-length=32", "--seed=5"]
    for at, picture in enumerate(pictures):
        picture.save(tmp_path / f"{at}.png")
        arguments += ["--reference", str(tmp_path / f"{at}.png")]
    result = CliRunner().invoke(
        main, ["generate", str(klein.bundle.root), PROMPT, "-o", str(tmp_path / "out.png"), *arguments]
    )
    assert result.exit_code == 0, result.output
    with Image.open(tmp_path / "out.png") as image:
        assert psnr(image, klein.generate(PROMPT, image=pictures, **QUICK).images[0]) >= 70
