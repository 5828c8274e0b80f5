"""What calibration found, as data, as tables and in words."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from fewstep.bundle import Bundle
from fewstep.errors import BundleError
from fewstep.io.files import format_bytes
from fewstep.manifest.variants import Variant
from fewstep_calibration.quality import Quality
from fewstep_calibration.quantize.overflow import Ranges


class LayerReport(msgspec.Struct, frozen=True):
    """Layers that share an input, or an attention."""

    names: list[str]
    scheme: str | None  # None: kept in the exported precision
    share: float  # of the denoiser's linear and convolution work
    error: float | None  # of their own outputs in 8 bits, relative to the outputs' spread
    sensitivity: float | None  # the relative error of the prediction with only these in 8 bits, if there was a search


class Calibration(msgspec.Struct, frozen=True):
    precision: str
    passed: bool
    stored: bool  # a failing variant does not take the place of one that passed
    replaced: bool  # whether an earlier variant with other graphs has gone, with its engines
    share: float
    min_psnr: float | None
    assured_psnr: float | None  # what the budget is held to: the mean less its standard error, on fitted pictures
    quality: Quality | None  # against the exported precision, on pictures that played no part in any choice
    ranges: Ranges | None
    sizes: dict[str, tuple[int, int]]  # the bytes of each graph, before and after
    layers: list[LayerReport]
    controlnets: dict[str, bool] = {}  # whether each of the bundle's was quantized


def tables(report: Calibration) -> list[tuple[list[str], list[list[object]]]]:
    """Return the header and rows of each."""
    schemes = Counter(layer.scheme or "as exported" for layer in report.layers for _ in layer.names)
    sizes: list[list[object]] = [[name, *map(format_bytes, sizes)] for name, sizes in report.sizes.items()]
    found = [
        (["graph", "exported", report.precision], sizes),
        (["scheme", "layers"], list(map(list, schemes.most_common()))),
    ]
    if report.ranges:
        peaks: list[list[object]] = [[name, f"{p.value:,.0f}", p.layer] for name, p in report.ranges.peaks.items()]
        found.append((["network", "largest value", "at"], peaks))
    return found


def findings(report: Calibration) -> Iterator[str]:
    if report.ranges:
        near = " and ".join(report.ranges.near_overflow)
        verdict = f"which is too close for the {near}: export in bf16" if near else "which leaves a safe margin"
        yield f"fp16 ends at 65,504, {verdict}."
    whose = "denoiser's and ControlNets'" if any(report.controlnets.values()) else "denoiser's"
    yield f"{report.share:.1%} of the work in the {whose} layers is in {report.precision}."
    if left := [name for name, quantized in report.controlnets.items() if not quantized]:
        yield f"These ControlNets stay as exported, and were not judged: {', '.join(left)}. Give them --control maps."
    if quality := report.quality:
        yield (
            f"The budget is {report.min_psnr:g} dB. The pictures that it was chosen on give {report.assured_psnr:.1f} "
            "dB, allowing for chance."
        )
        yield (
            f"On {len(quality.each_psnr)} held-out pictures: {quality.psnr:.1f} dB mean, {quality.worst_psnr:.1f} dB "
            f"worst, and {quality.different:.0%} came out as a different picture."
        )
    if report.replaced:
        yield f"This replaces the earlier {report.precision} variant. Build its engines again, if it had any."
    if report.passed:
        yield f"Use it with --precision {report.precision}."


def read_layers(bundle: Bundle, variant: Variant) -> list[LayerReport]:
    path = bundle.path(variant.layers)
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[LayerReport])
    except msgspec.DecodeError as error:
        raise BundleError(f"{path} cannot be read: {error}. Run `fewstep calibrate` again.") from error
