"""A published teacher in few evaluations: its own samplers, a fitted plan and a distilled student.

All that is made stays in FOLDER, so running it again resumes. On one core the student takes an hour, and the rest
half of one.
"""

from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import fewstep
from benchmarks.kernel_distance import Features, features, kernel_distance
from fewstep.bundle import Bundle
from fewstep.lora.files import read_lora
from fewstep.metrics import psnr
from fewstep_calibration.distill.recipe import Recipe
from fewstep_calibration.distill.train import distill
from fewstep_calibration.tune import tune
from fewstep_cli.output import print_table
from fewstep_export.export import export

MODEL = "google/ddpm-cifar10-32"
RECIPE = Recipe(teacher_samples=512, train_steps=1300, rank=32, skip=50, learning_rate=2e-4)
TEACHER_STEPS = 28
TEACHER = {"sampler": "ddim", "schedule": "even", "num_inference_steps": TEACHER_STEPS, "clip_sample": False}
CHUNK, PICTURES, TUNING_PICTURES = 32, 256, 32
REFERENCE_PICTURES, REFERENCE_SEED = 384, 1_000_000
SHOWN, SIDE, LABEL_WIDTH = 16, 32, 170


class Row(NamedTuple):
    name: str
    bundle: str
    options: dict[str, Any]


class Made(NamedTuple):
    pixels: NDArray[np.uint8]
    features: Features


def rows_for(folder: Path, steps: int) -> list[Row]:
    """The teacher also gets the student's start, since its estimates at the last timesteps are mere noise."""
    count, trained = {"num_inference_steps": steps}, read_lora(folder / "student.safetensors").student.timesteps or 0
    early = {"timesteps": (np.ceil(np.linspace(trained, 0, steps, endpoint=False)) - 1).tolist()}
    rows = [Row(f"DDIM, {steps}", "teacher", count), Row(f"DDIM, student's start, {steps}", "teacher", early)]
    if steps > 1:  # in one evaluation, DPM++ is DDIM and a plan has nothing to combine
        if (plan := f"in-{steps}") not in Bundle(folder / "teacher").manifest.plans:
            report = tune(folder / "teacher", name=plan, speedup=TEACHER_STEPS / steps, pictures=TUNING_PICTURES)
            assert report.evaluations == steps
        rows += [
            Row(f"DPM++ 2M, {steps}", "teacher", count | {"sampler": "dpmpp_2m"}),
            Row(f"Fitted plan, {steps}", "teacher", {"plan": plan}),
        ]
    return [*rows, Row(f"Student, {steps}", "student", count)]


def make(folder: Path, row: Row, count: int, seed: int = 0) -> Made:
    paths = {start: folder / "pictures" / f"{row.name} {start}.npz" for start in range(seed, seed + count, CHUNK)}
    if missing := [start for start, path in paths.items() if not path.exists()]:
        with fewstep.load(folder / row.bundle) as pipeline:
            for start in missing:
                pixels = np.array(pipeline.generate(seed=start, num_images_per_prompt=CHUNK, **row.options).images)
                np.savez(paths[start], pixels=pixels, features=features(pixels))
    chunks = [dict(np.load(path)) for path in paths.values()]
    return Made(*(np.concatenate([chunk[name] for chunk in chunks]) for name in Made._fields))


def contact_sheet(rows: dict[str, Made]) -> Image.Image:
    """The first seeds of each row, none chosen."""
    sheet = Image.new("RGB", (LABEL_WIDTH + SHOWN * SIDE, len(rows) * (SIDE + 2)), "white")
    for at, (name, made) in enumerate(rows.items()):
        sheet.paste(Image.fromarray(np.hstack(list(made.pixels[:SHOWN]))), (LABEL_WIDTH, at * (SIDE + 2)))
        ImageDraw.Draw(sheet).text((4, at * (SIDE + 2) + SIDE // 2), name, "black", anchor="lm", font_size=13)
    return sheet


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", multiple=True, type=int, default=(1, 2, 4), show_default=True)
def main(folder: Path, steps: list[int]) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    if not (lora := folder / "student.safetensors").exists():
        distill(MODEL, lora, RECIPE, progress=True)
    if not (folder / "teacher").exists():
        export(MODEL, folder / "teacher", precision="fp32", defaults=TEACHER)
    if not (folder / "student").exists():
        export(MODEL, folder / "student", precision="fp32", loras={lora: 1})

    reference = make(folder, teacher := Row("Teacher", "teacher", {}), REFERENCE_PICTURES, REFERENCE_SEED)
    same_seeds = make(folder, teacher, CHUNK)
    results = {row.name: make(folder, row, PICTURES) for count in steps for row in rows_for(folder, count)}
    table = []
    for name, made in results.items():
        distance, error = kernel_distance(made.features, reference.features)
        likeness = np.mean(list(map(psnr, made.pixels, same_seeds.pixels)))
        table.append([name, f"{distance:.2f} +- {error:.2f}", f"{likeness:.1f}"])
    print_table(["Method, evaluations", "Kernel distance", "PSNR"], table)
    contact_sheet({f"Teacher, {TEACHER_STEPS}": same_seeds} | results).save(folder / "pictures.png", optimize=True)


if __name__ == "__main__":
    main()
