"""What verification found, as data and as a page."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from fewstep import Settings
from fewstep_calibration import html
from fewstep_calibration.quality import Quality
from fewstep_calibration.quantize.report import LayerReport
from fewstep_calibration.runner import Pictures

TITLE = "fewstep verify"
HEADER = ("subject", "against", "size", "PSNR", "worst PSNR", "SSIM", "worst SSIM", "needs PSNR", "result")
LARGEST_SHOWN = 10
# A network whose relative error is past this is wrong, whatever its pictures score.
MAX_NETWORK_ERROR = 0.25


class Check(msgspec.Struct, frozen=True):
    subject: str
    against: str  # the exported precision, or "diffusers"
    size: tuple[int, int]
    min_psnr: float
    quality: Quality | None  # None if it made no pictures
    networks: dict[str, float]  # the relative error of each, given the same inputs as the other side's
    faults: list[str]  # none if it passed

    @property
    def row(self) -> list[str]:
        scores = ["-"] * 4
        if quality := self.quality:
            scores = [
                f"{quality.psnr:.1f}",
                f"{quality.worst_psnr:.1f}",
                f"{quality.ssim:.3f}",
                f"{quality.worst_ssim:.3f}",
            ]
        size = "x".join(map(str, self.size))
        return [self.subject, self.against, size, *scores, f"{self.min_psnr:.1f}", "FAIL" if self.faults else "pass"]


class Verification(msgspec.Struct, frozen=True):
    passed: bool
    device: str
    checks: list[Check]
    skipped: dict[str, str]  # what was not verified, and why
    page: str | None  # the path of the report

    @property
    def network_table(self) -> tuple[list[str], list[list[str]]]:
        names = list(dict.fromkeys(name for check in self.checks for name in check.networks))
        return ["subject", "against", *names], [
            [check.subject, check.against, *(f"{check.networks[n]:.2g}" if n in check.networks else "-" for n in names)]
            for check in self.checks
            if check.networks
        ]

    @property
    def notes(self) -> list[str]:
        faults = [f"{one.subject} against {one.against}: {fault}" for one in self.checks for fault in one.faults]
        return faults + [f"Not verified: {name}, as {reason}." for name, reason in self.skipped.items()]


class Shown(NamedTuple):
    settings: Sequence[Settings]
    pictures: Pictures
    references: Pictures


def page(bundle: str, found: Verification, shown: Sequence[Shown], layers: Mapping[str, Sequence[LayerReport]]) -> str:
    failed = [at for at, check in enumerate(found.checks) if check.faults]
    blocks = [
        _verdict(bundle, found),
        html.table(HEADER, [check.row for check in found.checks], failed),
        html.heading("Thresholds"),
        html.paragraph(
            "A subject passes if its mean PSNR, in dB, reaches the figure that it needs, and no network's error is "
            f"over {MAX_NETWORK_ERROR:g}. SSIM and the worst picture do not decide. "
            "Each figure is the subject's own budget, unless --min-psnr gave one for all."
        ),
        html.heading("Settings"),
        *_settings(found, shown),
    ]
    header, rows = found.network_table
    if rows:
        errors = [check.networks.values() for check in found.checks if check.networks]
        blocks += [
            html.heading("Error by network"),
            html.paragraph(
                "The norm of each output's error over the norm of the output, at the worst step of one picture. "
                "Against diffusers, the denoiser is compared at the first step."
            ),
            html.table(header, rows, [at for at, each in enumerate(errors) if max(each) > MAX_NETWORK_ERROR]),
        ]
    for check, pictures in zip(found.checks, shown, strict=True):
        blocks += _galleries(check, pictures)
    return html.page(TITLE, *blocks, *_layer_charts(layers))


def _verdict(bundle: str, found: Verification) -> Element:
    count, failures = len(found.checks), sum(bool(check.faults) for check in found.checks)
    details = [*found.notes, f"{count - failures} of {count} comparisons of {bundle} passed, on {found.device}."]
    if failures:
        return html.verdict("failed", "Failed", details)
    if found.skipped:
        return html.verdict("incomplete", "Incomplete", details)
    return html.verdict("passed", "Passed", details)


def _settings(found: Verification, shown: Sequence[Shown]) -> Iterator[Element]:
    """Yield each set of settings, under the subjects that it was used for. The table has their sizes."""
    used = [(check.subject, _shared_settings(each.settings)) for check, each in zip(found.checks, shown, strict=True)]
    for values, group in groupby(used, key=lambda pair: pair[1]):
        yield html.paragraph(f"For {'; '.join(dict.fromkeys(subject for subject, _ in group))}:")
        yield html.settings(values)


def _shared_settings(pictures: Sequence[Settings]) -> dict[str, object]:
    """Return what all the pictures were made with, but for the features that are switched off."""
    first, values = pictures[0], dict[str, object]()
    for name, option in Settings.options().items():
        if name not in ("prompt", "seed", "width", "height") and getattr(first, name) != option.default:
            values[name] = getattr(first, name)
    return {"pictures": len(pictures), "first_seed": first.seed} | values


def _galleries(check: Check, shown: Shown) -> Iterator[Element]:
    if check.quality is None:
        return
    yield html.heading(f"{check.subject} against {check.against}")
    order = np.argsort(check.quality.each_psnr).tolist()
    ranks = {order[len(order) // 2]: "Median", order[-1]: "Best", order[0]: "Worst"}
    for at in sorted(ranks, key=order.index):
        picture, pair = shown.settings[at], {check.against: shown.references[at], check.subject: shown.pictures[at]}
        yield html.gallery(
            f"{ranks[at]}, {check.quality.each_psnr[at]:.1f} dB: {picture.prompt} (seed {picture.seed})", pair
        )


def _layer_charts(layers: Mapping[str, Sequence[LayerReport]]) -> Iterator[Element]:
    errors = {
        precision: [(at, 100 * one.error) for at, one in enumerate(reports) if one.scheme and one.error is not None]
        for precision, reports in layers.items()
    }
    if not any(errors.values()):
        return
    yield html.heading("Error by layer")
    yield html.paragraph("As calibration measured it: each 8-bit layer's own error, relative to its outputs' spread.")
    yield html.line_chart(errors, "layers of the denoiser, in order", "error, %")
    for precision, reports in layers.items():
        searched = any(one.sensitivity for one in reports)
        values = {
            one.names[0] + ("" if one.scheme else " (as exported)"): 100 * value
            for one in reports
            if (value := one.sensitivity if searched else one.error) is not None
        }
        largest = dict(sorted(values.items(), key=lambda item: -item[1])[:LARGEST_SHOWN])
        meaning = "error of the prediction with only this in 8 bits" if searched else "the largest errors"
        yield html.bar_chart(largest, f"{precision}: {meaning}, %")
