"""Measure the demo model's prompt accuracy, or how its ControlNet places shapes, on seeds that training never used."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Unpack

import fewstep
from demo.outlines import in_outlines, outline
from demo.shapes import accuracy, shuffled_prompts
from fewstep.request.keywords import Options
from fewstep_export.export import export

CHECKPOINT = Path(__file__).parent / "checkpoint"
CONTROLNET = Path(__file__).parent / "controlnet"
FIRST_SEED = 100_000
SETTINGS: list[Options] = [{"max_sequence_length": 16}, {}, {"max_sequence_length": 16, "width": 96}]


def placed_share(pipeline: fewstep.Pipeline, prompts: Sequence[str], **settings: Unpack[Options]) -> float:
    """Return the share of the prompts' shapes that fill the outlines which the ControlNet is given."""
    seeds = range(FIRST_SEED, FIRST_SEED + len(prompts))
    outlines = [{"outline": picture} for picture in map(outline, prompts, seeds)]
    settings |= {"seed": FIRST_SEED, "control_image": outlines}
    images = pipeline.generate(prompts, **settings).images
    return fmean(placed for each in map(in_outlines, images, prompts, seeds) for placed in each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT)
    parser.add_argument("--pictures", type=int, default=400, help="pictures for each setting")
    parser.add_argument("--controlnet", type=Path, help="measure this ControlNet instead")
    args = parser.parse_args()
    prompts = shuffled_prompts()[: args.pictures]
    with tempfile.TemporaryDirectory() as folder:
        export(args.checkpoint, folder, controlnets={"outline": args.controlnet} if args.controlnet else {})
        with fewstep.load(folder) as pipeline:
            for settings in SETTINGS[:2] if args.controlnet else SETTINGS:
                if args.controlnet:
                    found = f"{placed_share(pipeline, prompts, **settings):.1%} of shapes in their outlines"
                else:
                    images = pipeline.generate(prompts, **settings | {"seed": FIRST_SEED}).images
                    found = f"{accuracy(images, prompts):.1%} of {len(images)}"
                print(f"{settings or 'The defaults'}: {found}", flush=True)


if __name__ == "__main__":
    main()
