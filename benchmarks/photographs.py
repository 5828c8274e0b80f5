"""The fast path on a published model, google/ddpm-cifar10-32: `python -m benchmarks.photographs [PART]...`.

It runs the README's commands, and scores their pictures against diffusers' own in fp32, on seeds that none of them saw.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw

import fewstep
from benchmarks.harness.timing import seconds
from fewstep.bundle import Bundle
from fewstep_calibration.quality import compare
from fewstep_cli.main import main as fewstep_command
from fewstep_cli.output import print_table

MODEL, STEPS = "google/ddpm-cifar10-32", 28
EXPORT = f"--sampler ddim --schedule even --steps {STEPS} --no-clip-sample"
# What makes each variant and plan, by its name.
RECIPES = {
    "int8": "calibrate --precision int8",
    "fp8": "calibrate --precision fp8",
    "half": "tune --name half --speedup 2 --quick",
    "quarter": "tune --name quarter --speedup 4",
    "quarter-quick": "tune --name quarter-quick --speedup 4 --quick",
    "quarter-int8": "tune --name quarter-int8 --speedup 4 --precision int8 --quick",
    "half-clipped": "tune --name half-clipped --speedup 2 --clip-sample --quick",
    "quarter-clipped": "tune --name quarter-clipped --speedup 4 --clip-sample --quick",
}
SHOWN, ZOOM, LABEL_HEIGHT = 10, 2, 18


class Method(NamedTuple):
    """A precision, a plan and sampling options: one row of a table."""

    precision: str | None = None
    plan: str | None = None
    options: dict[str, Any] = {}  # noqa: RUF012


FASTEST = Method("int8", "quarter-int8")
METHODS = {
    "DDIM, 28 steps": Method(),
    "Plan, 14 evaluations": Method(plan="half"),
    "Plan, 7 evaluations": Method(plan="quarter"),
    "DPM++ 2M, 7 steps": Method(options={"sampler": "dpmpp_2m", "num_inference_steps": 7}),
    "DDIM, 7 steps": Method(options={"num_inference_steps": 7}),
    "int8": Method("int8"),
    "int8, with the plan of 7": Method("int8", "quarter"),
    "int8, with a plan of 7 fitted on it": FASTEST,
}
PICTURED = ("Plan, 7 evaluations", "int8, with a plan of 7 fitted on it", "DDIM, 7 steps")


class Bench:
    def __init__(self, bundle: Path, count: int) -> None:
        self.bundle, self._count = bundle, count

    def run(self, line: str) -> None:
        command, *options = line.split()
        fewstep_command([command, str(self.bundle), *options], standalone_mode=False)

    def load(self, method: Method) -> fewstep.Pipeline:
        manifest = Bundle(self.bundle).manifest
        for name in filter(None, (method.precision, method.plan)):
            if name not in manifest.variants | manifest.plans:
                self.run(RECIPES[name])
        return fewstep.load(
            self.bundle, backend="onnxruntime", device="cpu", precision=method.precision, plan=method.plan
        )

    def scores(self, methods: dict[str, Method], *, clip: bool = False) -> dict[str, list[Image.Image]]:
        """Print a table, and return each method's pictures."""
        references, rows = diffusers_run(self._count, torch.float32, clip=clip)(), []
        made = {f"diffusers, {STEPS} DDIM steps": references}
        for name, method in methods.items():
            with self.load(method) as pipeline:
                made[name] = pipeline.generate(seed=0, num_images_per_prompt=self._count, **method.options).images
            quality = compare(map(np.asarray, made[name]), map(np.asarray, references))
            rows.append([name, f"{quality.psnr:.1f}", f"{quality.worst_psnr:.1f}", f"{quality.different:.0%}"])
        print_table(["", "PSNR", "Worst", "Different"], rows)
        return made

    def quality(self) -> None:
        made = self.scores(METHODS)
        sheet({name: made[name] for name in [next(iter(made)), *PICTURED]}).save(
            self.bundle.with_name("photographs.png")
        )

    def plans(self) -> None:
        self.scores({name: Method(plan=name) for name in ("half", "quarter-quick")})

    def clipping(self) -> None:
        plain = {f"DDIM, {n} steps": Method(options={"num_inference_steps": n, "clip_sample": True}) for n in (14, 7)}
        self.scores({name: Method(plan=name) for name in ("half-clipped", "quarter-clipped")} | plain, clip=True)

    def fp8(self) -> None:
        self.scores({"fp8": Method("fp8"), "fp8, with the plan of 14": Method("fp8", "half")})

    def engines(self) -> None:
        for precision in ("int8", "fp8"):
            self.load(Method(precision)).close()
            self.run(f"build --precision {precision} --gpu sm89")

    def speed(self) -> None:
        """Time the contestants in turn, so that all meet the same load. The first round warms them up."""
        with ExitStack() as stack:
            methods = {"fewstep": Method(), "fewstep, int8": Method("int8"), "fewstep, int8 and 7 evaluations": FASTEST}
            pipelines = {name: stack.enter_context(self.load(method)) for name, method in methods.items()}
            for batch in (1, 8):
                runs: dict[str, Callable[[], object]] = {
                    "diffusers, fp32": diffusers_run(batch, torch.float32),
                    "diffusers, bf16": diffusers_run(batch, torch.bfloat16),
                }
                for name, pipeline in pipelines.items():
                    runs[name] = functools.partial(pipeline.generate, seed=0, num_images_per_prompt=batch)
                rounds = [[seconds(run) / batch for run in runs.values()] for _ in range(4)][1:]
                times = list(map(statistics.median, zip(*rounds, strict=True)))
                rows = [
                    [name, f"{each:.2f}", f"{times[0] / each:.1f}x"] for name, each in zip(runs, times, strict=True)
                ]
                print_table([f"Batch {batch}", "Seconds a picture", "Against fp32"], rows)


def diffusers_run(count: int, dtype: torch.dtype, *, clip: bool = False) -> Callable[[], list[Image.Image]]:
    """Return a function that makes the pictures of seeds from 0, as DDIMPipeline does. Latents stay in fp32."""
    pipeline = diffusers.DDIMPipeline.from_pretrained(MODEL, dtype=dtype)
    unet = pipeline.unet.to(memory_format=torch.channels_last)
    scheduler = type(pipeline.scheduler).from_config(
        pipeline.scheduler.config, timestep_spacing="trailing", clip_sample=clip
    )

    @torch.inference_mode()
    def run() -> list[Image.Image]:
        x = torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(n)) for n in range(count)])
        scheduler.set_timesteps(STEPS)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x.to(dtype), timestep).sample.float(), timestep, x).prev_sample
        return list(pipeline.numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()))

    return run


def sheet(rows: dict[str, list[Image.Image]]) -> Image.Image:
    side = 32 * ZOOM
    page = Image.new("RGB", (SHOWN * side, len(rows) * (side + LABEL_HEIGHT)), "white")
    for row, (label, images) in enumerate(rows.items()):
        top = row * (side + LABEL_HEIGHT)
        ImageDraw.Draw(page).text((2, top + 2), label, "black", font_size=13)
        for column, image in enumerate(images[:SHOWN]):
            page.paste(image.resize((side, side), Image.Resampling.NEAREST), (column * side, top + LABEL_HEIGHT))
    return page


PARTS = ("quality", "clipping", "fp8", "engines", "speed")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*PARTS, "plans"]))
@click.option("--precision", type=click.Choice(["fp16", "fp32"]), default="fp16", show_default=True)
@click.option("--pictures", default=32, show_default=True, help="How many to score.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the picture and the bundle, to use again.")
def main(parts: tuple[str, ...], precision: str, pictures: int, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = (keep or Path(scratch)) / f"cifar-{precision}"
        if not bundle.exists():
            arguments = ["export", MODEL, str(bundle), "--precision", precision, *EXPORT.split()]
            fewstep_command(arguments, standalone_mode=False)
        for part in parts or PARTS:
            getattr(Bench(bundle, pictures), part)()


if __name__ == "__main__":
    main()
