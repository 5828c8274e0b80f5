"""From a checkpoint and a budget to a bundle that is fast by default."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
import xxhash
from msgspec.structs import replace

from fewstep import checks
from fewstep.backends import gpus, open_backend, resolve_device
from fewstep.bundle import Bundle, bundle_root
from fewstep.errors import RequestError, invalid
from fewstep.manifest import Manifest
from fewstep.manifest.engines import Size, SizeRange, parse_gpu
from fewstep.manifest.graph_files import GraphFiles
from fewstep.manifest.model import Defaults
from fewstep.manifest.plans import Coverage
from fewstep.manifest.presets import Recipe
from fewstep.metrics import MAX_PSNR
from fewstep.request.adapters import STEERING_OPTIONS
from fewstep.request.keywords import Options
from fewstep.request.settings import MAX_PICTURES
from fewstep_calibration.optimize import request as requests
from fewstep_calibration.optimize.exporting import exported_bundle
from fewstep_calibration.optimize.report import Optimization
from fewstep_calibration.optimize.request import Location, Request
from fewstep_calibration.optimize.steps import Machine, Steps, plan_name
from fewstep_calibration.prompts import split_prompts
from fewstep_calibration.runner import pictures_of, prompts_for, require_only
from fewstep_calibration.tune.coverage import coverage_of, defaults_within
from fewstep_calibration.tune.tuning import MAX_EVALUATIONS
from fewstep_export.engines.targets import runs_on

# Stricter than calibration's own budget, since what is chosen here runs without being asked for.
MIN_PSNR = 30.0
# Past this no plan can be tuned, and calibration, which makes about a hundred pictures, takes hours.
MAX_STEPS = MAX_EVALUATIONS


def optimize(
    model: Location,
    bundle: Location,
    prompts: Sequence[str] | None = None,
    *,
    sizes: Sequence[Size | SizeRange] = (),
    guidance: tuple[float, float] | None = None,
    steps: Sequence[int] = (),
    gpu: str | None = None,
    min_psnr: float | None = None,
    like: Location | None = None,
    exporting: Mapping[str, Any] | None = None,
    steering: Options | None = None,
    pictures: int = 64,
    quick: bool = False,
    backend: str = "auto",
    device: str | None = None,
    low_memory: bool = False,
    progress: bool = False,
) -> Optimization:
    """Export a model, and make the fastest precision and plan that keep `min_psnr` the bundle's default.

    `sizes`, `guidance`, `steps`, `pictures` and `quick` are as for `tune`. `exporting` has keywords of `export`, and
    `steering` control or IP-Adapter pictures and their scales. `gpu` is by default this machine's, if it has one.
    What is left out comes from the bundle `like`. A call that was stopped resumes when it is repeated.
    """
    if min_psnr is not None:
        checks.number("min_psnr", min_psnr, 0, MAX_PSNR)
    checks.integer("pictures", pictures, 4, MAX_PICTURES)
    require_only(STEERING_OPTIONS, steering or {}, "is not for a ControlNet or an IP-Adapter")
    if prompts is not None:
        split_prompts(prompts)  # too few are refused before the export
    device = resolve_device(device, "fp16")
    gpu_here = None if device == "cpu" else gpus.find_gpus()[gpus.device_index(device)].capability
    given = _given(exporting or {})
    request = Request(
        model=model,
        exporting=given | {"defaults": _given(given.get("defaults", {}))},
        prompts=prompts,
        steering=cast(Options, _given(steering or {})),
        sizes=SizeRange.each_of(sizes),
        guidance=guidance,
        steps=checks.several(checks.whole(1), MAX_STEPS).check("steps", steps),
        gpu=None if gpu is None else parse_gpu(gpu),
        min_psnr=min_psnr,
    )
    if like is not None:
        request = requests.like(request, Bundle(like), gpu_here)
    request = request._replace(gpu=request.gpu or gpu_here)
    machine = Machine(backend, device, low_memory, is_target=request.gpu == gpu_here)

    def check(draft: Manifest) -> None:
        _resolve(draft, request, pictures)
        _require_runnable(draft, bundle_root(bundle), request.gpu, machine)

    opened = exported_bundle(request, bundle, check, progress=progress)
    recipe, covers = _begin(opened, request, pictures)
    return Steps(opened, request, recipe, covers, machine, pictures, quick, progress).run()


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in keywords.items() if not (value is None or (type(value) is dict and not value))
    }


def _require_runnable(draft: Manifest, root: Path, gpu: int | None, machine: Machine) -> None:
    precision = draft.precision
    if gpu and not runs_on(precision, gpu):
        raise invalid("precision", precision, f"an sm{gpu} GPU cannot run it. Use fp16")
    if machine.device == "cpu":  # on a GPU, the back end may need engines that are not built yet
        files = GraphFiles(draft.graphs, (), precision, precision, False, root, lambda file: root / file.path)
        open_backend(machine.backend, "cpu", files).close()


def _resolve(manifest: Manifest, request: Request, pictures: int) -> tuple[Recipe, Coverage, Defaults]:
    """Check a request against the model. Return its recipe, what its plans will cover, and defaults within that."""
    covers = coverage_of(manifest, {}, request.steps, request.guidance, request.sizes)
    if (steps := max(covers.num_inference_steps)) > MAX_STEPS:
        raise RequestError(
            f"steps is {steps}{'' if request.steps else ' by default'}; optimize takes at most {MAX_STEPS}. "
            "Give fewer, with a sampler that adds no noise, as in `--steps 28 --sampler dpmpp_2m`.",
            param="steps",
        )
    defaults = defaults_within(manifest, {}, covers)
    for name in ("timesteps", "sigmas"):
        if name in request.exporting["defaults"] and getattr(defaults, name) is None:
            raise RequestError(f"steps is {steps}, and the {name} make another number. Leave it out.", param="steps")
    manifest = replace(manifest, defaults=defaults)
    samples = [
        pictures_of(manifest, prompts, pictures, request.steering, 0, held_out=held_out)
        for prompts, held_out in zip(prompts_for(manifest, request.prompts), (False, True), strict=True)
    ]
    recipe = Recipe(
        min_psnr=MIN_PSNR if request.min_psnr is None else float(request.min_psnr),
        gpu=request.gpu,
        sizes=request.sizes,
        guidance=request.guidance and covers.guidance_scale,
        steps=request.steps and covers.num_inference_steps,
        prompts=None if request.prompts is None else len(set(request.prompts)),
        controlnets=samples[0][0].controlnet_conditioning_scale,
        ip_adapter_scale=samples[0][0].ip_adapter_scale,
        samples=xxhash.xxh3_128_hexdigest(msgspec.json.encode(samples)),
    )
    return recipe, covers, defaults


def _begin(bundle: Bundle, request: Request, pictures: int) -> tuple[Recipe, Coverage]:
    """Record the recipe. The work of an earlier run stands if it had the same one, and is dropped otherwise."""
    recipe, covers, defaults = _resolve(bundle.manifest, request, pictures)

    def begun(manifest: Manifest) -> Manifest:
        if manifest.recipe == recipe and manifest.finished:
            return manifest
        own = {plan_name(precision) for precision in bundle.precisions}
        plans = {name: plan for name, plan in manifest.plans.items() if name not in own}
        return replace(manifest, defaults=defaults, recipe=recipe, finished=(), presets=(), plans=plans)

    bundle.update(begun)
    return recipe, covers
