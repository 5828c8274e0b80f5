"""What there is to verify in a bundle, and the least PSNR that each must reach."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import msgspec

from fewstep import RequestError
from fewstep.backends import gpus
from fewstep.bundle import Bundle
from fewstep.manifest.engines import SizeRange, covered, engines_by_target
from fewstep.request.coverage import fit_for, require_covered
from fewstep.request.keywords import Options
from fewstep_calibration.quantize.calibration import MIN_PSNR
from fewstep_calibration.runner import pictures_of
from fewstep_calibration.steering import split_steering

# For unquantized networks on other kernels. Rounding alone moves details in a real model's picture.
FLOAT_PSNR = 25.0
# A variant or plan is judged on other seeds here, and on fewer, so it may fall this far short of its record.
MARGIN = 3.0


class Subject(NamedTuple):
    precision: str
    engines: bool
    plan: str | None
    settings: Options  # without the plan: those of the pictures that it should match
    min_psnr: float
    detail: str = ""  # what tells it from others of its plan

    @property
    def name(self) -> str:
        return self.precision + " engines" * self.engines + (f", plan {self.plan}" if self.plan else "") + self.detail


def adapters_in(settings: Options) -> Options:
    """Return the settings of LoRAs, ControlNets and the IP-Adapter, which a plan is verified with as they are."""
    return split_steering(settings)[1] | {"loras": settings.get("loras")}


def find_subjects(
    bundle: Bundle,
    settings: Options,
    lora_digests: Mapping[str, str],
    precision: str | None,
    plan: str | None,
    backend: str,
    device: str,
) -> tuple[list[Subject], dict[str, str]]:
    """Return the subjects, and why each of the others is left out."""
    manifest, subjects, skipped = bundle.manifest, [], {}
    gpu = None if device == "cpu" else gpus.find_gpus()[gpus.device_index(device)]
    sizes: dict[str, list[SizeRange]] = {}  # by each precision that runs here, the sizes of its engines
    for name in [precision] if precision else bundle.precisions:
        variant, graphs = manifest.variants.get(name), bundle.graphs(name)
        if variant and not variant.passed and not precision:
            skipped[name] = f"it missed its budget; name it with --precision {name}"
            continue
        if name == "fp8" and gpu and gpu.capability < gpus.FP8_CAPABILITY:
            skipped[name] = f"fp8 needs sm89 or newer, and this GPU is sm{gpu.capability}"
            continue
        floor = _floor(bundle, name)
        if variant and not plan and backend != "tensorrt":
            subjects.append(Subject(name, False, None, settings, floor))
        built = {key: one for key, one in engines_by_target(manifest.engines, graphs).items() if "denoiser" in one}
        here = [one for target, one in built.items() if gpu and target.capability == gpu.capability]
        sizes[name] = []
        if built and bundle.distrust:
            skipped[f"{name} engines"] = "they are from the Hub, and --trust does not name their owner"
        elif here and backend in ("auto", "tensorrt"):
            sizes[name] = covered(here[-1].values())[0]
            for size in [] if plan else _sizes(settings, sizes[name]):
                subjects.append(Subject(name, True, None, settings | size, floor))
        elif built:
            reason = f"the back end is {backend}" if here else f"they are for {next(iter(built))}, not for {device}"
            skipped[f"{name} engines"] = reason
        elif backend == "tensorrt":
            skipped[f"{name} engines"] = "none are built"

    for name in [plan] if plan else manifest.plans if plan is None else ():
        fitted = manifest.plans[name]
        if (at := precision or fitted.precision) not in sizes:
            skipped[f"plan {name}"] = f"it was fitted on {at}, which is not verified here"
            continue
        try:
            subjects += _plan_subjects(bundle, name, at, settings, lora_digests, sizes[at])
        except RequestError as error:
            skipped[f"plan {name}"] = f"it does not cover the {error.param} asked for"
    return subjects, skipped


def _plan_subjects(
    bundle: Bundle, name: str, precision: str, asked: Options, lora_digests: Mapping[str, str], built: list[SizeRange]
) -> Iterator[Subject]:
    """Yield one for each number of steps and each shift. Steps and guidance in `asked` count if they are covered."""
    manifest, fitted = bundle.manifest, bundle.manifest.plans[name]
    covers, defaults, seen = fitted.covers, fitted.defaults, set()
    (least, greatest), guidance = covers.guidance_scale, asked.get("guidance_scale")
    guidance = guidance if guidance is not None and least <= guidance <= greatest else defaults.guidance_scale
    counts = [steps for steps in covers.num_inference_steps if steps == asked.get("num_inference_steps")]
    sizes = [size for one in built for size in one.ends if any(size in each for each in covers.sizes)]
    sizes += [(defaults.width, defaults.height), *(end for one in covers.sizes for end in (one.smallest, one.largest))]
    if asked.get("width") or asked.get("height"):
        sizes = [(asked.get("width") or defaults.width, asked.get("height") or defaults.height)]
    for steps, (width, height) in product(counts or covers.num_inference_steps, sizes):
        own: Any = {"width": width, "height": height, "num_inference_steps": steps, "guidance_scale": guidance}
        own = {**msgspec.structs.asdict(defaults), **own, **adapters_in(asked)}
        (picture,) = pictures_of(manifest, [""], 1, own | {"plan": name}, 0)
        require_covered(manifest, picture, lora_digests)
        floor = min(fit_for(manifest, picture).psnr - MARGIN, _floor(bundle, precision))
        if (steps, picture.shift) not in seen:
            seen.add((steps, picture.shift))
            detail = f", {steps} steps" * (len(covers.num_inference_steps) > 1)
            yield Subject(precision, any((width, height) in one for one in built), name, own, floor, detail)


def _floor(bundle: Bundle, precision: str) -> float:
    variant = bundle.manifest.variants.get(precision)
    if variant is None:
        return FLOAT_PSNR
    return (variant.score.min_psnr if variant.score else MIN_PSNR) - MARGIN * variant.passed


def _sizes(settings: Options, available: list[SizeRange]) -> list[Options]:
    """The size that was asked for, or else the ends of each profile, which has its own kernels."""
    if settings.get("width") or settings.get("height") or not available:
        return [{"width": settings.get("width"), "height": settings.get("height")}]
    return [{"width": width, "height": height} for sizes in available for width, height in sizes.ends]
