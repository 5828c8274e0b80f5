"""What `--lora-rank` costs a step, and how long a swap takes."""

import math
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import save_file

import fewstep
from benchmarks.harness.timing import seconds
from fewstep.backends.base import Tensor
from fewstep.manifest.lora import LoraLayout
from fewstep.stages.executor import RunGraph, Tensors
from fewstep_cli import options
from fewstep_export.export import export


def write_random_lora(layout: LoraLayout, path: Path, seed: int) -> Path:
    """A LoRA of the full rank on every layer that takes one."""
    random, tensors = np.random.default_rng(seed), {}
    for module, (outputs, *inputs) in (layout.layers["conditioning"] | layout.layers["denoiser"]).items():
        for factor, shape in {"A": (layout.rank, math.prod(inputs)), "B": (outputs, layout.rank)}.items():
            tensors[f"{module}.lora_{factor}.weight"] = (random.standard_normal(shape, "f") / 100).astype(np.float16)
    save_file(tensors, path)
    return path


def time_swaps(pipeline: fewstep.Pipeline, layout: LoraLayout, folder: Path) -> None:
    """Print the time to read a LoRA, and to put on the device one that is not there."""
    paths = [write_random_lora(layout, folder / f"{seed}.safetensors", seed) for seed in range(3)]
    reading = [seconds(partial(pipeline.loras.add, path.stem, path)) for path in paths]
    swapping = [seconds(partial(pipeline.loras.inputs, {path.stem: 1})) for path in paths]
    rescaling = seconds(lambda: pipeline.loras.inputs({paths[-1].stem: 0.5}))
    click.echo(
        f"A LoRA of {paths[0].stat().st_size / 1e6:.0f} MB: read in {statistics.median(reading):.3f} s, "
        f"swapped in {statistics.median(swapping):.3f} s, another strength in {rescaling:.3f} s"
    )


@click.command()
@click.argument("model")
@click.option("--rank", default=32, show_default=True)
@click.option("--size", type=options.size, default="512", show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--backend", default="auto", show_default=True)
def main(model: str, rank: int, size: tuple[int, int], rounds: int, backend: str) -> None:
    """Export MODEL without T5, with a LoRA rank and without, and time unguided steps of the two in turn."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        steps = []
        for name, lora_rank in (("plain", None), ("branched", rank)):
            bundle = export(model, Path(folder, name), t5=False, lora_rank=lora_rank)
            pipeline = stack.enter_context(fewstep.load(bundle.root, backend=backend, low_memory=True))
            if bundle.manifest.lora:
                time_swaps(pipeline, bundle.manifest.lora, Path(folder))
            steps.append(warm_step(pipeline, size))
        times = np.array([[seconds(step) for step in steps] for _ in range(rounds)])
    plain, branched = np.median(times, axis=0)
    low, middle, high = np.quantile(times[:, 1] / times[:, 0] - 1, [0.25, 0.5, 0.75])
    click.echo(f"A step takes {plain:.3f} s with no LoRA rank and {branched:.3f} s at rank {rank}")
    click.echo(f"The rank adds {middle:.1%} (quartiles of the rounds: {low:.1%} to {high:.1%})")


def warm_step(pipeline: fewstep.Pipeline, size: tuple[int, int]) -> Callable[[], object]:
    executor, loras = pipeline.executor, dict.fromkeys(list(pipeline.loras)[-1:], 1.0)
    feeds: dict[str, Tensor] = {}

    def record(name: str, inputs: Tensors, run: RunGraph) -> dict[str, Tensor]:
        feeds.update(inputs if name == "denoiser" else {})
        return run(inputs)

    with executor.hooked(record):
        pipeline.generate("a fox", width=size[0], height=size[1], num_inference_steps=1, guidance_scale=1, loras=loras)

    def step() -> object:
        return executor.backend.download(executor.run("denoiser", feeds)["prediction"])

    step()
    return step


if __name__ == "__main__":
    main()
