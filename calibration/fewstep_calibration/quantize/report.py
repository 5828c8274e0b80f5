"""What calibration found."""

import msgspec

from fewstep.bundle import Bundle
from fewstep.errors import BundleError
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
    quality: Quality | None  # on held-out prompts, against the exported precision
    ranges: Ranges | None
    sizes: dict[str, tuple[int, int]]  # the bytes of each graph, before and after
    layers: list[LayerReport]


def read_layers(bundle: Bundle, variant: Variant) -> list[LayerReport]:
    path = bundle.path(variant.layers)
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[LayerReport])
    except msgspec.DecodeError as error:
        raise BundleError(f"{path} cannot be read: {error}. Run `fewstep calibrate` again.") from error
