"""Check that memory returns after `close`, and stays flat over many pictures of mixed sizes."""

import gc
import random
from pathlib import Path

import click
import psutil

import fewstep


def resident_megabytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss >> 20


@click.command()
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--backend", default="auto")
@click.option("--pictures", type=click.IntRange(10), default=1000, show_default=True)
def main(bundle: Path, backend: str, pictures: int) -> None:
    after_close = []
    for _ in range(20):
        with fewstep.load(bundle, backend=backend) as pipeline:
            pipeline.generate("a", num_inference_steps=1)
        after_close.append(resident_megabytes())
    click.echo(f"MiB after each of 20 loads: {after_close}")

    choose, during = random.Random(0).choice, []
    with fewstep.load(bundle, backend=backend) as pipeline:
        side = pipeline.bundle.manifest.defaults.width
        sides = [side // 2, side * 3 // 4, side]
        for index in range(1, pictures + 1):
            pipeline.generate(f"prompt {index}", width=choose(sides), height=choose(sides), num_inference_steps=2)
            if index % (pictures // 10) == 0:
                during.append(resident_megabytes())
    click.echo(f"MiB after each tenth of {pictures} pictures: {during}")


if __name__ == "__main__":
    main()
