"""Measure the demo model's prompt accuracy through diffusers' own pipeline."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import StableDiffusion3Pipeline
from PIL import Image

from demo.shapes import accuracy, shuffled_prompts

CHECKPOINT = Path(__file__).parent / "checkpoint"
GRID_COLUMNS = 12


class Setting(NamedTuple):
    width: int = 64
    height: int = 64
    length: int = 16
    t5: bool = True
    guidance: float = 7.0


SETTINGS = (
    Setting(length=256),
    Setting(),
    Setting(length=77),
    Setting(length=256, t5=False),
    Setting(t5=False),
    Setting(width=96),
    Setting(height=96),
    Setting(width=96, length=256),
    Setting(height=96, length=256),
    Setting(guidance=1.0),
)


def evaluate(checkpoint: Path, pictures: int, device: torch.device, grid: Path | None) -> None:
    """Print the accuracy at each setting, on the first `pictures` prompts. Picture i has seed i."""
    full = StableDiffusion3Pipeline.from_pretrained(checkpoint).to(device)
    without_t5 = StableDiffusion3Pipeline(**{**full.components, "text_encoder_3": None, "tokenizer_3": None})
    prompts = shuffled_prompts()[:pictures]
    rows = []
    for setting in SETTINGS:
        images = generate(full if setting.t5 else without_t5, prompts, setting)
        print(f"{setting}: {accuracy(images, prompts):.1%} of {len(images)}", flush=True)
        rows.append(images[:GRID_COLUMNS])
    if grid is not None:
        contact_sheet(rows).save(grid)


def generate(pipeline: StableDiffusion3Pipeline, prompts: list[str], setting: Setting) -> list[Image.Image]:
    pipeline.set_progress_bar_config(disable=True)
    batch = 200 if pipeline.device.type == "cuda" else 8
    images: list[Image.Image] = []
    for first in range(0, len(prompts), batch):
        chunk = prompts[first : first + batch]
        images += pipeline(
            chunk,
            width=setting.width,
            height=setting.height,
            max_sequence_length=setting.length,
            guidance_scale=setting.guidance,
            generator=[torch.Generator().manual_seed(first + i) for i in range(len(chunk))],
        ).images
    return images


def contact_sheet(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    pitch = 2 + max(max(image.size) for row in rows for image in row)
    sheet = Image.new("RGB", (pitch * max(map(len, rows)), pitch * len(rows)))
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(image, (pitch * x, pitch * y))
    return sheet


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT)
    parser.add_argument("--pictures", type=int, default=400, help="pictures for each setting")
    parser.add_argument("--grid", type=Path, help="save sample pictures here, a row for each setting")
    args = parser.parse_args()
    evaluate(args.checkpoint, args.pictures, best_device(), args.grid)


if __name__ == "__main__":
    main()
