"""Pictures, masks and settings as people really give them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fewstep
from fewstep.io.images import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)


def saved(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    stream.seek(0)
    return stream


@pytest.mark.parametrize("name", ["grey.tiff", "colour.tiff", "colour.png"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_once_as_pillow_turns_it(tmp_path, name, orientation):
    image = PHOTO.convert("L" if "grey" in name else "RGB")
    image.getexif()[274] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    read = read_image("image", read_image("image", tmp_path / name))
    assert np.array_equal(read, ImageOps.exif_transpose(image).convert("RGB"))


def test_damaged_exif_is_ignored():
    assert np.array_equal(read_image("image", saved(PHOTO, exif=b"Exif\0\0no tags here")), PIXELS)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "GIF"])
def test_an_animation_gives_its_first_frame(format):
    first = PHOTO.convert("L")
    file = saved(first, format, save_all=True, append_images=[ImageOps.invert(first)])
    assert np.array_equal(read_image("image", file), first.convert("RGB"))


def test_16_bit_grey_keeps_its_transparent_level():
    file = saved(Image.fromarray(np.array([[0, 257 * 100]], np.uint16)), transparency=0)
    assert np.asarray(read_image("image", file))[0, :, 0].tolist() == [255, 100]


def test_a_tensor_is_read_as_an_array_is():
    assert np.array_equal(read_image("control_image", torch.from_numpy(PIXELS)), PIXELS)


def test_an_array_may_have_one_channel():
    assert np.array_equal(np.asarray(read_image("image", PIXELS[..., :1]))[..., 2], PIXELS[..., 0])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PHOTO.convert("I"), "all below 256"),
        (PIXELS.transpose(2, 0, 1), r"shape \(3, 12, 20\)"),
        (torch.zeros(8, 8, requires_grad=True), "Give it as uint8"),
        (io.BytesIO(b"ftypheic"), "format is not known"),
        ("~nobody-at-all/a.png", "No such file"),
    ],
)
def test_an_ambiguous_picture_is_refused(source, message):
    with pytest.raises(fewstep.RequestError, match=message):
        read_image("image", source)


def test_numpy_values_mean_what_pythons_do_and_huge_ones_are_refused(models):
    plain = {"prompt": "a", "sampler": "euler", "seed": 1, "sigmas": [0.5], "vae_tiling": False}
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        made = pipeline.generate(**{name: np.array(value)[()] for name, value in plain.items()}, max_sequence_length=4)
        assert made.settings == pipeline.prepare(**plain, max_sequence_length=4)
        with pytest.raises(fewstep.RequestError, match=r"seed is .*; it must be a whole number"):
            pipeline.prepare("a", seed=10**5000)
