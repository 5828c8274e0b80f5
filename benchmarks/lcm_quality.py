"""The demo model's prompt accuracy and variety with its LCM-LoRA, beside the teacher and beside few Euler steps."""

import tempfile
from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

import fewstep
from demo.shapes import BACKGROUND, accuracy, shuffled_prompts
from fewstep_export.export import export

DEMO = Path(__file__).parents[1] / "demo"
VARIETY_PROMPTS, VARIETY_SEEDS = 6, 8
LCM: dict[str, Any] = {"sampler": "lcm", "schedule": "even", "num_inference_steps": 4, "guidance_scale": 1}


def unseen_prompts() -> list[str]:
    """Those that the LoRA was not trained on."""
    trained = set((DEMO / "prompts.txt").read_text(encoding="utf-8").splitlines())
    return [prompt for prompt in shuffled_prompts() if prompt not in trained]


def variety(pictures: list[Image.Image]) -> float:
    """One minus the intersection over union of the shapes' pixels, as a mean over pairs of pictures."""
    masks = [np.abs(np.asarray(picture, int) - BACKGROUND).max(axis=-1) > 64 for picture in pictures]
    return float(np.mean([(a ^ b).sum() / max((a | b).sum(), 1) for a, b in combinations(masks, 2)]))


def score(pipeline: fewstep.Pipeline, pictures: int, **settings: Any) -> tuple[float, float]:
    """Return accuracy on `pictures` prompts, and variety across the seeds of a few."""
    prompts = unseen_prompts()[:pictures]
    groups = [
        pipeline.generate(prompt, seed=1000 * at, num_images_per_prompt=VARIETY_SEEDS, **settings).images
        for at, prompt in enumerate(prompts[:VARIETY_PROMPTS])
    ]
    made = pipeline.generate(prompts, seed=0, **settings).images
    return accuracy(made, prompts), float(np.mean([variety(group) for group in groups]))


@click.command()
@click.option("--model", default=DEMO / "checkpoint")
@click.option("--lora", type=click.Path(path_type=Path), default=DEMO / "lcm-lora.safetensors")
@click.option("--pictures", default=400, show_default=True)
@click.option("--max-sequence-length", default=16, show_default=True)
@click.option("--steps", multiple=True, type=int, default=(1, 2, 4, 8), show_default=True)
@click.option("--shift", default=3.0, show_default=True)
@click.option("--teacher/--no-teacher", default=True, help="Also run the 28 guided steps, which take longest.")
def main(
    model: str, lora: Path, pictures: int, max_sequence_length: int, steps: list[int], shift: float, teacher: bool
) -> None:
    """Print a row for each sampler and number of steps."""
    lcm, defaults = LCM | {"shift": shift}, {"max_sequence_length": max_sequence_length}
    euler = lcm | {"sampler": "euler"}
    plain: dict[str, dict[str, Any]] = {"Euler, 28 guided steps": {}} if teacher else {}
    plain |= {f"Euler, {count} steps": euler | {"num_inference_steps": count} for count in steps}
    merged = {f"LCM-LoRA, {count} steps": lcm | {"num_inference_steps": count} for count in steps}
    for loras, rows in (({}, plain), ({lora: 1.0}, merged)):
        with tempfile.TemporaryDirectory() as folder:
            export(model, folder, precision="fp32", loras=loras, defaults=defaults)
            with fewstep.load(folder) as pipeline:
                for name, settings in rows.items():
                    right, varied = score(pipeline, pictures, **settings)
                    click.echo(f"{name:24} accuracy {right:6.1%}  variety {varied:.2f}")


if __name__ == "__main__":
    main()
