"""Choosing the precision and plan that a bundle is loaded with, and opening a back end for them."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from fewstep.backends import PROVIDERS, open_backend, resolve_device
from fewstep.backends.base import Backend
from fewstep.bundle import Bundle
from fewstep.errors import BackendError, BundleError, invalid
from fewstep.manifest.presets import Preset

_log = logging.getLogger(__name__)


class Opened(NamedTuple):
    backend: Backend
    precision: str
    plan: str | None


def presets_for(bundle: Bundle, precision: str | None, plan: str | None, *, exact: bool) -> list[Preset]:
    """Return the presets to try, in order, ending with one for any device. A given precision or plan overrides them."""
    manifest = bundle.manifest
    if exact:
        if plan or precision not in (None, manifest.precision):
            rule = f"that means {manifest.precision} and no plan, not {plan or precision}. Leave one of them out"
            raise invalid("exact", exact, rule)
        if manifest.packed in manifest.variants:
            raise BundleError(f"{bundle.root} is packed with only {manifest.packed}. Use the one it was packed from.")
        precision, plan = manifest.precision, ""
    bundle.graphs(precision)
    presets = [*manifest.presets, Preset(precision or bundle.precisions[0], None, None)]
    if named := precision or manifest.packed:  # it runs on any device, even where it is slower
        presets = [replace(preset, device=None) for preset in presets if preset.precision == named]
    last = next(at for at, preset in enumerate(presets) if preset.device is None)
    return [each if plan is None else replace(each, plan=plan or None, psnr=None) for each in presets[: last + 1]]


def open_preset(bundle: Bundle, presets: list[Preset], backend: str, device: str | None) -> Opened:
    """Open the first preset that suits the device and can run on it."""
    kind = resolve_device(device, bundle.manifest.precision).partition(":")[0]
    simulated = (provider := PROVIDERS.get((backend, kind))) is not None and provider.simulates_8_bits
    *faster, last = (each for each in presets if each.device is None or (each.device == kind and not simulated))
    reasons = {}
    for preset in faster:
        try:
            return _open(bundle, preset, backend, device)
        except BackendError as error:
            reasons[preset] = error
    opened = _open(bundle, last, backend, device)
    for preset, reason in reasons.items():
        _log.warning("Using %s, since the bundle's default, %s, cannot run here. %s", last, preset, reason)
    return opened


def _open(bundle: Bundle, preset: Preset, backend: str, device: str | None) -> Opened:
    if backend == "tensorrt":
        bundle.require_trust()
    files = bundle.files(preset.precision)
    # Where `auto` passes over a bundle's engines because they are not trusted, the user is told so.
    distrust = bundle.distrust if backend == "auto" and resolve_device(device, files.precision) != "cpu" else None
    try:
        opened = open_backend(backend, device, files)
    except BackendError as error:
        if distrust:
            raise BackendError(f"{distrust} Without them: {error}") from error
        raise
    if distrust:
        _log.warning("Using %s. %s", opened.name, distrust)
    return Opened(opened, preset.precision, preset.plan)
