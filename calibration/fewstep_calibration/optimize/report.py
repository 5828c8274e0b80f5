"""What `optimize` chose, and what that gains and costs."""

from collections.abc import Iterator

import msgspec

from fewstep.manifest.plans import Coverage


class Measured(msgspec.Struct, frozen=True):
    """A precision and a plan, at the bundle's default settings."""

    precision: str
    plan: str | None
    evaluations: int
    seconds: float | None  # for one picture; None where the GPU is not in this machine
    psnr: float | None  # the mean against the exact picture, on unseen prompts and seeds; None if it is that picture


class Optimization(msgspec.Struct, frozen=True):
    gpu: int | None
    min_psnr: float
    before: Measured
    after: Measured
    others: list[Measured]  # they met the budget too, and are slower
    covers: Coverage | None  # the requests that the chosen plan runs
    built: list[str]  # the graphs that this run built engines for
    notes: list[str]  # what was left out or fell short, and why


def table(report: Optimization) -> tuple[list[str], list[list[str]]]:
    def row(label: str, each: Measured) -> list[str]:
        before = report.before
        timed = (
            [f"{each.seconds:.3f}", f"{before.seconds / each.seconds:.2f}x"] if each.seconds and before.seconds else []
        )
        psnr = "exact" if each.psnr is None else f"{each.psnr:.1f} dB"
        return [label, each.precision, each.plan or "-", str(each.evaluations), *timed, psnr]

    timed = ["seconds", "speed"] if report.before.seconds else []
    rows = [row("before", report.before), row("after", report.after), *(row("also", each) for each in report.others)]
    return ["", "precision", "plan", "evaluations", *timed, "PSNR"], rows


def findings(report: Optimization) -> Iterator[str]:
    if report.after.psnr is None:
        yield f"Nothing faster keeps {report.min_psnr:g} dB, so the bundle runs as exported."
    else:
        yield f"The budget was {report.min_psnr:g} dB. The bundle now runs as in 'after'; --exact runs it as exported."
    if report.covers:
        yield f"The plan covers {report.covers}. Other requests take the plain sampler."
    if report.before.seconds is None:
        yield f"Nothing was timed, since this did not run on an sm{report.gpu} GPU. There, run `fewstep bench`."
