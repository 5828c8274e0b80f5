from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from demo import shapes

PROMPT = "a red circle left of a blue square"
SIZE = (64, 64)
CIRCLE = shapes.coverage("circle", (16, 30), 11, SIZE)
SQUARE = shapes.coverage("square", (46, 34), 11, SIZE)


def picture(red: shapes.Floats = CIRCLE, blue: shapes.Floats = SQUARE) -> Image.Image:
    return shapes.paint([("red", red), ("blue", blue)])


def with_noise(image: Image.Image, std: float) -> Image.Image:
    pixels = np.asarray(image) + np.random.default_rng(0).normal(0, std, (*SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("size", [(64, 64), (96, 64), (64, 96)])
def test_every_drawn_picture_matches_its_prompt(size: tuple[int, int]) -> None:
    prompts = shapes.shuffled_prompts()
    images = [shapes.draw(prompt, seed, size) for seed, prompt in enumerate(prompts)]
    assert images[0].size == size
    assert shapes.accuracy(images, prompts) == 1


def test_a_picture_matches_only_the_two_prompts_that_describe_it() -> None:
    for seed, prompt in enumerate([PROMPT, "a white triangle above a purple circle"]):
        image = shapes.draw(prompt, seed)
        matched = [other for other in shapes.SCENES if shapes.matches(image, other)]
        assert [shapes.SCENES[other] for other in matched] == [shapes.SCENES[prompt]] * 2


@pytest.mark.parametrize(
    "prompt",
    [
        "a green circle left of a blue square",
        "a blue circle left of a red square",
        "a red square left of a blue square",
        "a red circle left of a blue circle",
        "a red circle right of a blue square",
        "a red circle above a blue square",
        "a red circle",
    ],
)
def test_wrong_colour_shape_order_or_count_fails(prompt: str) -> None:
    assert shapes.matches(picture(), PROMPT)
    assert not shapes.matches(picture(), prompt)


def test_faint_noise_passes_and_strong_noise_fails() -> None:
    assert shapes.matches(with_noise(picture(), 4), PROMPT)
    assert not shapes.matches(with_noise(picture(), 30), PROMPT)


def test_ragged_outline_fails() -> None:
    y, x = np.indices(SIZE) + 0.5 - np.array([30, 16])[:, None, None]
    ragged = np.clip(11.5 + 1.2 * np.sin(7 * np.arctan2(y, x)) - np.hypot(x, y), 0, 1)
    assert not shapes.matches(picture(red=ragged), PROMPT)


def test_blob_between_a_circle_and_a_square_is_not_a_square() -> None:
    blob = np.maximum(shapes.coverage("circle", (45, 34), 10, SIZE), shapes.coverage("square", (46, 34), 10, SIZE))
    assert not shapes.matches(picture(blue=blob), PROMPT)


def test_blur_a_speck_or_a_faded_colour_fails() -> None:
    speck = shapes.coverage("circle", (30, 8), 2, SIZE)
    assert not shapes.matches(picture().filter(ImageFilter.GaussianBlur(1.5)), PROMPT)
    assert not shapes.matches(shapes.paint([("red", CIRCLE), ("blue", SQUARE), ("green", speck)]), PROMPT)
    assert not shapes.matches(picture(red=0.75 * CIRCLE), PROMPT)


def test_the_seed_alone_decides_the_layout() -> None:
    assert shapes.draw(PROMPT, 0).tobytes() == shapes.draw(PROMPT, 0).tobytes()
    assert len({shapes.draw(PROMPT, seed).tobytes() for seed in range(20)}) == 20


def test_accuracy_is_the_share_that_match() -> None:
    assert shapes.accuracy([picture(), Image.new("RGB", SIZE, shapes.BACKGROUND)], [PROMPT] * 2) == 0.5


def test_a_prompt_outside_the_grammar_is_refused() -> None:
    with pytest.raises(ValueError, match="not a demo prompt"):
        shapes.matches(picture(), "an astronaut on a horse")


def test_the_prompt_file_is_the_start_of_the_shuffle() -> None:
    prompts = Path(shapes.__file__).with_name("prompts.txt").read_text().splitlines()
    assert len(set(prompts)) == 400
    assert prompts == shapes.shuffled_prompts()[:400]
