"""What a plan is to cover: the ranges that were asked for, or else ranges around the bundle's settings."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from fewstep import Pipeline, RequestError, checks
from fewstep.errors import invalid
from fewstep.manifest import Manifest
from fewstep.manifest.engines import Size, SizeRange
from fewstep.manifest.model import Defaults
from fewstep.manifest.plans import Coverage
from fewstep.request.canvas import SIDES, side_range
from fewstep.request.keywords import Options
from fewstep.request.sampling import MAX_GUIDANCE, MAX_STEPS
from fewstep.request.settings import resolve, resolve_defaults
from fewstep_calibration.tune.examples import sizes_in

# Of the bundle's sides. Around 1024 x 1024, that takes in 1344 x 768 and 768 x 1344.
_SIDE_FACTORS = (3 / 4, 4 / 3)
# Of the part of the bundle's guidance scale that is above none. Around 7, that is 3 to 10.
_GUIDANCE_FACTORS = (1 / 3, 3 / 2)


def coverage_of(
    manifest: Manifest,
    settings: Options,
    steps: Sequence[int],
    guidance: tuple[float, float] | None,
    sizes: Sequence[Size | SizeRange],
) -> Coverage:
    """Check what was asked for. A single value in `settings` is covered alone."""
    given = resolve_defaults(manifest, settings)
    steps = checks.several(checks.whole(1, MAX_STEPS), MAX_STEPS).check("steps", steps)
    if guidance is None:
        exact = settings.get("guidance_scale") is not None or manifest.guidance == "none"
        guidance = (given.guidance_scale,) * 2 if exact else _guidance_around(manifest, given.guidance_scale)
    if settings.get("num_inference_steps") is not None or not steps:
        steps = [given.num_inference_steps, *steps]
    ranges = SizeRange.each_of(sizes)
    for width, height in (end for each in ranges for end in each.ends):
        resolve(manifest, "", {"width": width, "height": height})
    each = dict.fromkeys(resolve_defaults(manifest, settings | {"num_inference_steps": count}) for count in steps)
    if len(each) > 1 and any(one.timesteps or one.sigmas for one in each):
        raise invalid("steps", steps, "one of them follows the bundle's own timesteps or sigmas. Tune that one alone")
    return Coverage(
        tuple(one.num_inference_steps for one in each),
        _checked_guidance(manifest, guidance, settings.get("guidance_scale")),
        tuple(dict.fromkeys(ranges)) or (_sizes_around(manifest),),
    )


def runnable_sizes(pipeline: Pipeline) -> tuple[SizeRange, ...]:
    """Return the default sizes that the back end has engines for, the bundle's own first."""
    manifest, kept = pipeline.bundle.manifest, list[SizeRange]()
    own = manifest.defaults.width, manifest.defaults.height
    for sizes in [_sizes_around(manifest), SizeRange(own, own), *_engine_sizes(manifest)]:
        with suppress(RequestError):
            for width, height in chain(*sizes_in(manifest, [sizes])):
                pipeline.prepare("", width=width, height=height)
            if not any(sizes.smallest in wider and sizes.largest in wider for wider in kept):
                kept.append(sizes)
    return tuple(kept)


def defaults_within(manifest: Manifest, settings: Options, covers: Coverage) -> Defaults:
    """Return the settings of a request that names the plan alone: the bundle's, or the nearest that are covered."""
    given, sizes = resolve_defaults(manifest, settings), covers.sizes[0]
    width, height = map(_clamped, (given.width, given.height), sizes.smallest, sizes.largest)
    nearest: Options = {
        "width": int(width),
        "height": int(height),
        "num_inference_steps": covers.num_inference_steps[0],
        "guidance_scale": _clamped(given.guidance_scale, *covers.guidance_scale),
    }
    return resolve_defaults(manifest, settings | nearest)


def _clamped(value: float, least: float, greatest: float) -> float:
    return min(max(value, least), greatest)


def _guidance_around(manifest: Manifest, scale: float) -> tuple[float, float]:
    if scale <= (off := 1 - manifest.guidance_offset):
        return scale, scale
    least, greatest = (off + (scale - off) * factor for factor in _GUIDANCE_FACTORS)
    return min(scale, max(math.floor(2 * least) / 2, off + 0.5)), min(math.ceil(2 * greatest) / 2, MAX_GUIDANCE)


def _checked_guidance(manifest: Manifest, guidance: object, default: float | None) -> tuple[float, float]:
    ends = checks.several(checks.real(0, MAX_GUIDANCE), 2).check("guidance", guidance)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise invalid("guidance", guidance, "give the least scale and then the greatest")
    least, greatest = ends
    if least < greatest and manifest.guidance == "none":
        raise invalid("guidance", guidance, "this model has no guidance. Leave it out")
    if least < greatest and least <= (off := 1 - manifest.guidance_offset) and manifest.guidance == "classifier_free":
        raise invalid(
            "guidance",
            guidance,
            f"{off:g} or less turns guidance off, which needs a plan of its own. Start above {off:g}",
        )
    if default is not None and not least <= default <= greatest:
        raise invalid("guidance_scale", default, f"it must be within the range to cover, {least:g} to {greatest:g}")
    return least, greatest


def _sizes_around(manifest: Manifest) -> SizeRange:
    defaults, multiple = manifest.defaults, manifest.latent.multiple

    def scaled(factor: float) -> Size:
        width, height = (
            int(_clamped(round(getattr(defaults, side) * factor / multiple) * multiple, *side_range(manifest, side)))
            for side in SIDES
        )
        return width, height

    return SizeRange(*map(scaled, _SIDE_FACTORS))


def _engine_sizes(manifest: Manifest) -> list[SizeRange]:
    return [sizes for engine in manifest.engines for sizes in engine.sizes]
