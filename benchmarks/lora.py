"""What room for run-time LoRAs costs a step, and how long a swap takes."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from safetensors.numpy import save_file

import fewstep
from fewstep.manifest.lora import LoraRoom
from fewstep_cli import options
from fewstep_export.export import export


def write_random_lora(room: LoraRoom, path: Path, seed: int) -> Path:
    """A LoRA that fills all the room."""
    random, tensors = np.random.default_rng(seed), {}
    for module, (outputs, *inputs) in (item for layers in room.layers.values() for item in layers.items()):
        for factor, shape in {"A": (room.rank, math.prod(inputs)), "B": (outputs, room.rank)}.items():
            tensors[f"{module}.lora_{factor}.weight"] = (random.standard_normal(shape, "f") / 100).astype(np.float16)
    save_file(tensors, path)
    return path


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def swaps(pipeline: fewstep.Pipeline, room: LoraRoom, folder: Path) -> None:
    """Print the time to read a LoRA, and to put on the device one that is not there."""
    paths = [write_random_lora(room, folder / f"{seed}.safetensors", seed) for seed in range(3)]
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
@click.option("--rounds", default=3, show_default=True)
@click.option("--backend", default="auto", show_default=True)
def main(model: str, rank: int, size: tuple[int, int], rounds: int, backend: str) -> None:
    """Export MODEL without T5, with room and without, and time an unguided step of each."""
    request: dict[str, int] = {"width": size[0], "height": size[1], "num_inference_steps": 1 + rounds}
    best = {}
    for room_rank in (None, rank):
        with tempfile.TemporaryDirectory() as folder:
            room = export(model, Path(folder, "bundle"), t5=False, lora_rank=room_rank).manifest.lora
            with fewstep.load(Path(folder, "bundle"), backend=backend, low_memory=True) as pipeline:
                if room:
                    swaps(pipeline, room, Path(folder))
                best[room_rank] = min(step_times(pipeline, request, {"2": 1.0} if room else {}))
        click.echo(f"Rank {room_rank or 0}: {best[room_rank]:.3f} s a step")
    click.echo(f"Rank {rank} adds {best[rank] / best[None] - 1:.1%}")


def step_times(pipeline: fewstep.Pipeline, request: dict[str, Any], loras: dict[str, float]) -> list[float]:
    """Time each step but the first, which loads the network."""
    ends = []

    def record(step: fewstep.Step) -> None:
        ends.append(time.perf_counter())
        if step.index + 1 == step.total:
            step.cancel()

    with suppress(fewstep.Cancelled):
        pipeline.generate(
            "a fox", guidance_scale=1, sampler="euler", loras=loras, callback_on_step_end=record, **request
        )
    return np.diff(ends).tolist()


if __name__ == "__main__":
    main()
