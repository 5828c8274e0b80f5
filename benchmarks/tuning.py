"""Fitted plans on the demo model: `python -m benchmarks.tuning [peers] [budgets] [ranges]`.

Plans are fitted as `fewstep tune` fits them, then judged on prompts and seeds that it never saw.
"""

import bisect
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import click
import numpy as np

import fewstep
from benchmarks.subjects.step_savers import Peer
from fewstep.bundle import Bundle
from fewstep.manifest.engines import SizeRange
from fewstep.request.keywords import Options
from fewstep_calibration.prompts import read_prompts, split_prompts
from fewstep_calibration.quality import DIFFERENT_PSNR, compare
from fewstep_calibration.tune import tune
from fewstep_calibration.tune.recording import Pixels
from fewstep_cli.output import print_table
from fewstep_export.export import export

DEMO = Path(__file__).resolve().parents[1] / "demo"
PROMPTS = read_prompts(DEMO / "prompts.txt")
STEPS, T5_TOKENS = 28, 16
SIZES = [(64, 64), (96, 64), (64, 96)]
SPEEDUPS = {"half": 2, "third": 3, "quarter": 4}
JUDGED_SCALES = (3, 4.5, 6, 7.5, 9)
JUDGED_SIZES = [*SIZES, (72, 88), (96, 96)]
COLUMNS = ["PSNR", "Worst", "Different", "DPM++ 2M"]
# A cache cannot hit a budget exactly, so it may go this far over.
ALLOWANCE = 1.05


def fit_once(bundle: Path, name: str) -> None:
    if name not in Bundle(bundle).manifest.plans:
        tune(bundle, PROMPTS, name=name, speedup=SPEEDUPS[name], guidance=(7, 7), sizes=SIZES)


def against_peers(bundle: Path, prompts: list[str]) -> None:
    peer = Peer(DEMO / "checkpoint", STEPS, guidance_scale=7.0, max_sequence_length=T5_TOKENS)
    reference = peer.run(prompts)
    unit = reference.work / (2 * STEPS)
    for name, speedup in list(SPEEDUPS.items())[:2]:  # no cache gets down to a quarter
        fit_once(bundle, name)
        with fewstep.load(bundle, plan=name) as pipeline:
            cost = pipeline.bundle.manifest.plans[name].fits[0].evaluations
            runs = {f"plan {name}": (float(cost), _pixels(pipeline.generate(prompts, seed=0)))}
        for method, tries in peer.candidates(1 / speedup):
            at = bisect.bisect_left(
                tries, True, hi=len(tries) - 1, key=lambda t: peer.run(prompts[:2], **t).work <= ALLOWANCE * cost * unit
            )
            run = peer.run(prompts, **tries[at])
            runs[method] = run.work / unit, run.pixels
        scores = [(method, work, compare(pixels, reference.pixels)) for method, (work, pixels) in runs.items()]
        rows = [[m, f"{work:.1f}", f"{q.psnr:.1f}", f"{q.worst_psnr:.1f}", f"{q.ssim:.3f}"] for m, work, q in scores]
        print_table(["Method", "Work", "PSNR", "Worst", "SSIM"], rows)


def at_budgets(bundle: Path, prompts: list[str]) -> None:
    for name in SPEEDUPS:
        fit_once(bundle, name)
    with fewstep.load(bundle) as pipeline:
        scores = _beside_the_solver(pipeline, prompts, list(SPEEDUPS), {"seed": 0})
    print_table(["Plan", *COLUMNS], [[name, *_cells(*pair)] for name, pair in scores.items()])


def over_ranges(bundle: Path, prompts: list[str]) -> None:
    """One plan of a third of the evaluations. Each guidance scale meets each size, on seeds of their own."""
    if "ranged" not in Bundle(bundle).manifest.plans:
        tune(bundle, PROMPTS, name="ranged", speedup=3, guidance=(3, 9), sizes=[SizeRange((64, 64), (96, 96))])
    groups: defaultdict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with fewstep.load(bundle) as pipeline:
        for at, (scale, (width, height)) in enumerate(product(JUDGED_SCALES, JUDGED_SIZES)):
            options: Options = {"guidance_scale": scale, "width": width, "height": height, "seed": at * len(prompts)}
            pair = _beside_the_solver(pipeline, prompts, ["ranged"], options)["ranged"]
            for label in f"guidance {scale:g}", f"{width}x{height}":
                for scores, new in zip(groups[label], pair, strict=True):
                    scores.extend(new)
    print_table(["Pictures", *COLUMNS], [[label, *_cells(*pair)] for label, pair in sorted(groups.items())])


def _beside_the_solver(
    pipeline: fewstep.Pipeline, prompts: list[str], plans: list[str], options: Options
) -> dict[str, list[Sequence[float]]]:
    """Return each picture's PSNR with each plan, and with DPM++ 2M at that plan's cost."""

    def pictures(more: Options) -> list[Pixels]:
        return _pixels(pipeline.generate(prompts, **options | more))

    references, scores = pictures({}), {}
    for name in plans:
        steps = pipeline.bundle.manifest.plans[name].fits[0].evaluations // 2
        ways: list[Options] = [{"plan": name}, {"sampler": "dpmpp_2m", "num_inference_steps": steps}]
        scores[name] = list[Sequence[float]](compare(pictures(way), references).each_psnr for way in ways)
    return scores


def _cells(planned: Sequence[float], plain: Sequence[float]) -> list[str]:
    error, different = np.std(planned, ddof=1) / np.sqrt(len(planned)), np.mean(np.less(planned, DIFFERENT_PSNR))
    return [
        f"{np.mean(planned):.1f} +- {error:.1f}",
        f"{min(planned):.1f}",
        f"{different:.0%}",
        f"{np.mean(plain):.1f}",
    ]


def _pixels(result: fewstep.Result) -> list[Pixels]:
    return [np.asarray(image) for image in result.images]


PARTS = {"peers": against_peers, "budgets": at_budgets, "ranges": over_ranges}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--pictures", default=48, show_default=True, help="How many to judge on.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the bundle; its plans are used again.")
def main(parts: tuple[str, ...], pictures: int, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = (keep or Path(scratch)) / "demo"
        if not bundle.exists():
            export(DEMO / "checkpoint", bundle, precision="fp32", defaults={"max_sequence_length": T5_TOKENS})
        for part in parts or PARTS:
            PARTS[part](bundle, split_prompts(PROMPTS).held_out[-pictures:])


if __name__ == "__main__":
    main()
