"""The least work with which diffusers matches each plan's PSNR on the demo model. `subjects/shortcuts.py` holds it.

Every picture is scored against diffusers' own in fp32. Here fp32 stands for a GPU's fp16, on both sides.
"""

import bisect
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
import torch

import fewstep
from benchmarks.subjects.peers import Diffusers
from benchmarks.subjects.shortcuts import MEASURED_STEPS, PLANS, Shortcut
from benchmarks.subjects.stages import RECIPE
from benchmarks.tuning import DEMO, PROMPTS, T5_TOKENS, fit_once
from fewstep.bundle import Bundle
from fewstep_calibration.prompts import split_prompts
from fewstep_calibration.quality import compare
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.tune.recording import Pixels
from fewstep_cli.output import print_table
from fewstep_export.export import export

SIDE = 64
# A peer that comes this near counts as equal. It is about the standard error of a mean of 48 pictures.
TOLERANCE_DB = 1.0
# Each of diffusers' modes with its precision, and the precisions of ours that it is timed beside.
MODES = {
    "compiled": ("fp32", ("fp32", "fp8", "int8")),
    "compiled fp8": ("fp32", ("fp8",)),
    "bf16": ("bf16", ("int8",)),
}
# Each list of shortcuts is in order of work, and ends where more work no longer raises the PSNR.
LADDERS = [
    [Shortcut(steps) for steps in range(4, 17)],
    *([Shortcut(steps, interval) for steps in range(2, 16, 2)] for interval in (2, 3, 4)),
]


def whole_steps(shortcut: Shortcut) -> int:
    """Return how many steps run the network."""
    later = range(shortcut.steps + 1, MEASURED_STEPS, shortcut.interval) if shortcut.interval else ()
    return shortcut.steps + len(later)


def cheapest(score: Callable[[Shortcut], float], least: float) -> Shortcut | None:
    """Return the shortcut with the fewest whole steps that scores `least`."""
    best = None
    for ladder in LADDERS:
        cheaper = [each for each in ladder if not best or whole_steps(each) < whole_steps(best)]
        if cheaper and score(cheaper[-1]) >= least:
            best = cheaper[bisect.bisect_left(cheaper, least, key=score)]
    return best


@torch.inference_mode()
def peer_pictures(peer: Diffusers, prompts: Sequence[str], shortcut: Shortcut | None) -> list[Pixels]:
    latents = torch.cat([peer.noise(SIDE, seed) for seed in range(len(prompts))])
    with peer.taking(shortcut, MEASURED_STEPS) as steps:
        made = peer.pipeline(list(prompts), latents=latents, num_inference_steps=steps, max_sequence_length=T5_TOKENS)
    return list(map(np.asarray, made.images))


def our_pictures(bundle: Path, precision: str, plan: str, prompts: Sequence[str]) -> list[Pixels]:
    fit_once(bundle, plan)
    if precision not in Bundle(bundle).precisions:
        calibrate(bundle, precision, PROMPTS, pictures=8, **RECIPE)
    with fewstep.load(bundle, precision=precision, plan=plan) as pipeline:
        return list(map(np.asarray, pipeline.generate(prompts, seed=0).images))


@click.command()
@click.option("--pictures", default=48, show_default=True, help="How many to score.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the bundle; its plans are used again.")
def main(pictures: int, keep: Path | None) -> None:
    prompts, rows = split_prompts(PROMPTS).held_out[-pictures:], []
    references = peer_pictures(Diffusers(DEMO / "checkpoint", "cpu", "fp32"), prompts, None)
    with tempfile.TemporaryDirectory() as scratch:
        if not (bundle := (keep or Path(scratch)) / "demo").exists():
            export(DEMO / "checkpoint", bundle, precision="fp32", defaults={"max_sequence_length": T5_TOKENS})
        ours = {
            (precision, plan): compare(our_pictures(bundle, precision, plan, prompts), references).psnr
            for precision in ("fp32", "fp8", "int8")
            for plan in PLANS
        }
    for mode, (own_precision, precisions) in MODES.items():
        peer = Diffusers(DEMO / "checkpoint", "cpu", own_precision)
        peer.set_mode(mode)
        score = functools.cache(lambda each, peer=peer: compare(peer_pictures(peer, prompts, each), references).psnr)
        for (precision, plan), psnr in ours.items():
            if precision in precisions:
                best = cheapest(score, psnr - TOLERANCE_DB)
                cells = [best, 2 * whole_steps(best), f"{score(best):.1f}"] if best else ["none", "", ""]
                rows.append([precision, plan, f"{psnr:.1f}", mode, *cells])
    print_table(["fewstep", "Plan", "PSNR", "diffusers", "Shortcut", "Evaluations", "PSNR"], rows)


if __name__ == "__main__":
    main()
