"""From a bundle and a goal to a stored plan."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real

from msgspec.structs import replace

import fewstep
from fewstep import Pipeline, RequestError, Settings, checks
from fewstep.bundle import Bundle
from fewstep.errors import IgnoredSettingWarning
from fewstep.io.progress import progress_bar
from fewstep.manifest.engines import Size, SizeRange
from fewstep.manifest.model import Defaults
from fewstep.manifest.plans import CoveredLora
from fewstep.metrics import MAX_PSNR
from fewstep.request.adapters import Adapters
from fewstep.request.keywords import Options
from fewstep.request.planning import plan_for
from fewstep.request.settings import MAX_PICTURES, resolve
from fewstep.sampling.plan import Plan
from fewstep_calibration.runner import pictures_of, prompts_for, require_only
from fewstep_calibration.steering import split_steering
from fewstep_calibration.tune.coverage import coverage_of, defaults_within, runnable_sizes
from fewstep_calibration.tune.examples import NEGATIVE_PROMPTS, Examples, Mix, examples
from fewstep_calibration.tune.plain import adds_noise, converged, with_steps
from fewstep_calibration.tune.recording import Advance, Pixels, Recording, record, render
from fewstep_calibration.tune.report import Report, report_of
from fewstep_calibration.tune.save import store
from fewstep_calibration.tune.trials import HeldOut, Trials

# The search's time grows with the cube of the reference's length.
MAX_EVALUATIONS = 200
_RECORDED = {*Defaults.__struct_fields__, *Adapters.options()} - {
    "width",
    "height",
    "control_guidance_start",
    "control_guidance_end",
}


def tune(
    bundle: str | os.PathLike[str],
    prompts: Sequence[str] | None = None,
    *,
    name: str = "fast",
    speedup: float | None = None,
    min_psnr: float | None = None,
    settings: Options | None = None,
    steps: Sequence[int] = (),
    guidance: tuple[float, float] | None = None,
    sizes: Sequence[Size | SizeRange] = (),
    loras: Mapping[str, str | os.PathLike[str]] | None = None,
    negative_prompts: Sequence[str] | None = None,
    pictures: int = 64,
    quick: bool = False,
    precision: str | None = None,
    backend: str = "auto",
    device: str | None = None,
    low_memory: bool = False,
    progress: bool = False,
) -> Report:
    """Fit a plan that imitates the sampler of `settings`, and store it in the bundle as `name`.

    It covers each of `steps`, the `guidance` from its first scale to its second, `sizes`, and `loras` up to their
    strengths in `settings`, or else 1. So too the ControlNets and the IP-Adapter that `settings` gives pictures.
    It runs at `precision` and aims at the exported precision's pictures, so
    `min_psnr` is a budget for both together. With no goal, `speedup` is 2. `quick` fits once, and compares less.
    """
    _check(name, speedup, min_psnr, pictures)
    if isinstance(prompts, str) or isinstance(negative_prompts, str):
        raise RequestError("prompts and negative_prompts are each a list of strings. Read a file with `read_prompts`.")
    opened, settings = Bundle(bundle), settings or {}
    opened.graphs(precision)
    manifest = opened.manifest
    if manifest.packed in manifest.variants:
        raise RequestError(
            f"{opened.root} is packed for {manifest.packed}, and a plan aims at the {manifest.precision} pictures. "
            "Tune the bundle that it was packed from, and pack that again."
        )
    require_only(_RECORDED, settings, "a plan cannot record")
    settings, steering = split_steering(settings)
    (steered,) = pictures_of(manifest, [""], 1, steering, 0)
    covers = coverage_of(manifest, settings, steps, guidance, sizes)
    settings = settings | {"num_inference_steps": covers.num_inference_steps[0]}
    (example,) = resolve(manifest, "", settings | {"guidance_scale": covers.guidance_scale[0]})
    references = [plan_for(opened, with_steps(opened, example, count)) for count in covers.num_inference_steps]
    ranges = [_budgets(reference, example.sampler) for reference in references]
    budgets = list(map(partial(_budget, speedup=speedup), references, ranges))
    split = prompts_for(manifest, prompts)
    negatives = _negatives(negative_prompts, guided=references[0].guided)
    opened.require_writable()
    load = partial(fewstep.load, bundle, backend=backend, device=device, plan="", loras=loras, low_memory=low_memory)

    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar("Recording", None, show=progress, unit=" evaluations"))
        # The variant comes first, so that a GPU that cannot run it says so before the long part.
        pipeline = stack.enter_context(load(precision=precision or opened.precisions[0]))
        # A fit comes back to every prompt and map at every step.
        pipeline.stages.encoder.keeps_all = pipeline.stages.hints.keeps_all = True
        strengths = dict.fromkeys(pipeline.loras, 1.0) | example.loras
        covers = replace(
            covers,
            sizes=covers.sizes if sizes else runnable_sizes(pipeline) or covers.sizes,
            loras=tuple(CoveredLora(lora, pipeline.loras.digest(lora), scale) for lora, scale in strengths.items()),
            controlnets=steered.controlnet_conditioning_scale,
            ip_adapter_scale=steered.ip_adapter_scale,
        )
        mixes = _mixes(pipeline, Mix(strengths, covers.controlnets, covers.ip_adapter_scale))
        chosen = examples(manifest, settings | steering, covers, split, negatives, mixes, pictures)
        for picture in *chosen.fitting, *chosen.held_out:
            pipeline.batch_size(picture)
        with ExitStack() as recording:
            teacher = pipeline
            if pipeline.precision != manifest.precision:
                pipeline.executor.unload(pipeline.executor.loaded)
                teacher = recording.enter_context(load(precision=manifest.precision))
            recorded = _recorded(teacher, chosen, covers.num_inference_steps, bar.update, quick=quick)

        outcomes = []
        for material, possible, budget in zip(recorded, ranges, budgets, strict=True):
            bar.set_description_str("Fitting", refresh=False)
            trials = Trials(pipeline, *material, bar.update)
            if not quick:
                trials.race(budget)
            spent = budget if min_psnr is None else trials.least_budget(possible, min_psnr)
            outcomes.append(trials.outcome(possible, spent, quick=quick))

    defaults = defaults_within(manifest, settings, covers)
    return store(opened, report_of(name, defaults, covers, pipeline.precision, min_psnr, outcomes), outcomes)


def _check(name: str, speedup: float | None, min_psnr: float | None, pictures: int) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise RequestError(
            f"name is {name!r}; use up to 64 letters, digits, dots, dashes and underscores.", param="name"
        )
    if speedup is not None and min_psnr is not None:
        raise RequestError("Both a speedup and a least PSNR are given. One follows from the other, so give only one.")
    if min_psnr is not None:
        checks.number("min_psnr", min_psnr, 0, MAX_PSNR)
    checks.integer("pictures", pictures, 1, MAX_PICTURES)


def _negatives(given: Sequence[str] | None, *, guided: bool) -> list[str]:
    if given and any(given) and not guided:
        message = "negative_prompts has no effect: these settings make no unconditional pass."
        warnings.warn(IgnoredSettingWarning(message, param="negative_prompts"), stacklevel=3)
    return [text for text in (NEGATIVE_PROMPTS if given is None else given) if text and guided]


def _budgets(reference: Plan, sampler: str) -> range:
    """Return the numbers of evaluations that a plan for this reference can have."""
    if adds_noise(reference):
        raise RequestError(
            f"The {sampler} sampler adds fresh noise at each step, so fewer steps cannot give its picture. "
            "Tune a deterministic one, such as `--sampler euler`."
        )
    if len(reference.evaluations) < 2 or reference.cost > MAX_EVALUATIONS:
        raise RequestError(
            f"These settings take {reference.cost} evaluations. Tuning needs at least 2 steps and at most "
            f"{MAX_EVALUATIONS} evaluations: change `--steps`."
        )
    return range(1 + reference.guided, reference.cost)


def _budget(reference: Plan, budgets: range, speedup: float | None) -> int:
    speedup, most = 2 if speedup is None else speedup, reference.cost / budgets[0]
    if not (isinstance(speedup, Real) and 1 < speedup <= most):
        raise RequestError(
            f"speedup is {speedup!r}; with {reference.cost} evaluations it must be above 1 and at most {most:g}.",
            param="speedup",
        )
    return max(budgets[0], int(reference.cost / speedup))


def _mixes(pipeline: Pipeline, everything: Mix) -> list[Mix]:
    """Each LoRA, ControlNet and IP-Adapter alone, and all together, with the LoRAs if their ranks fit the bundle."""
    mixes = [Mix(loras={name: strength}) for name, strength in everything.loras.items()]
    mixes += [Mix(controlnets={name: scale}) for name, scale in everything.controlnets.items()]
    mixes += [Mix(ip_adapter_scale=everything.ip_adapter_scale)] * (everything.ip_adapter_scale is not None)
    try:
        pipeline.loras.check(everything.loras)
    except RequestError:
        everything = everything._replace(loras={})
    return mixes + [everything] * (everything not in (Mix(), *mixes))


def _recorded(
    teacher: Pipeline, pictures: Examples, counts: Sequence[int], advance: Advance, *, quick: bool
) -> list[tuple[Recording, HeldOut]]:
    """Run all that needs the exported precision, for each number of steps."""
    bundle, recorded = teacher.bundle, []

    def rendered(pictures: Sequence[Settings]) -> list[Pixels]:
        return render(teacher, pictures, [plan_for(bundle, picture) for picture in pictures], advance)

    longest = [with_steps(bundle, picture, max(counts)) for picture in pictures.held_out]
    solutions = None if quick else rendered([converged(bundle, picture) for picture in longest])
    for steps in counts:
        fitting, held_out = ([with_steps(bundle, picture, steps) for picture in each] for each in pictures)
        recorded.append((record(teacher, fitting, advance), HeldOut(held_out, rendered(held_out), solutions)))
    return recorded
