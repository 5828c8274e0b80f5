"""The options that decide a picture's path from noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fewstep import checks
from fewstep.errors import invalid
from fewstep.manifest import Manifest
from fewstep.manifest.schedules import SHIFTS, FlowSchedule, Schedule
from fewstep.request.options import Ignored, OptionRecord, Values, any_value, option, same_presence
from fewstep.sampling.catalog import SAMPLERS, grid_for, samplers_for, schedules_for
from fewstep.sampling.flow import default_shift
from fewstep.sampling.recipe import Recipe
from fewstep.sampling.starts import starts_without_signal

MAX_STEPS = 1000
MAX_GUIDANCE = 100
_MAX_LAYERS = 1000
_MAX_LEVEL = 1_000_000  # of a timestep or a sigma; each model has its own limit


def _planned(rule: checks.Rule, help: str, flag: str, **details: Any) -> Any:
    """An option that acts only through the plan, whose skeleton is already in the batch key."""
    return option(rule, help, flag=flag, batch=any_value, **details)


@dataclass(frozen=True, kw_only=True)
class Sampling(OptionRecord):
    num_inference_steps: int = _planned(checks.whole(1, MAX_STEPS), "Sampler steps.", "--steps")
    guidance_scale: float = _planned(
        checks.real(0, MAX_GUIDANCE), "The guidance scale; 1 or less turns it off.", "--guidance"
    )
    sampler: str = _planned(checks.TEXT, f"One of {', '.join(SAMPLERS)}.", "--sampler")
    schedule: str = _planned(
        checks.TEXT, "The spacing of steps: diffusers, even, karras, exponential or beta.", "--schedule"
    )
    shift: float = _planned(checks.real(*SHIFTS), "How far steps crowd toward noise, in flow models.", "--shift")
    timesteps: tuple[float, ...] | None = _planned(
        checks.several(checks.real(0, _MAX_LEVEL), MAX_STEPS),
        "The timestep of each step, in place of a number of steps.",
        "--timesteps",
        default=None,
    )
    sigmas: tuple[float, ...] | None = _planned(
        checks.several(checks.real(0, _MAX_LEVEL), MAX_STEPS),
        "Noise levels, in place of a number of steps: before the shift, or for a UNet with the final one.",
        "--sigmas",
        default=None,
    )
    eta: float = _planned(checks.real(0, 1), "How much fresh noise ddim and tcd add.", "--eta", default=0.0)
    guidance_rescale: float = _planned(
        checks.real(0, 1), "How far a UNet's guided output is scaled back.", "--guidance-rescale", default=0.0
    )
    clip_sample: bool = _planned(
        checks.FLAG, "Clip each estimate of the picture to the range of pixels, in pixel space.", "--clip-sample"
    )
    plan: str | None = _planned(
        checks.TEXT, "A plan made by `fewstep tune`, or an empty name for none.", "--plan", default=None, any_plan=True
    )
    skip_guidance_layers: tuple[int, ...] | None = option(
        checks.several(checks.whole(0), _MAX_LAYERS),
        "The layers for SD3.5's skip-layer guidance.",
        None,
        "--skip-layers",
        same_presence,
    )
    skip_layer_guidance_scale: float = _planned(
        checks.real(0, MAX_GUIDANCE), "The scale of that guidance.", "--skip-scale", default=2.8, any_plan=True
    )
    skip_layer_guidance_start: float = _planned(
        checks.real(0, 1), "Where it starts, as a share of the steps.", "--skip-start", default=0.01, any_plan=True
    )
    skip_layer_guidance_stop: float = _planned(
        checks.real(0, 1), "Where it stops.", "--skip-stop", default=0.2, any_plan=True
    )

    @property
    def skipping_steps(self) -> tuple[int, ...]:
        """The steps that have skip-layer guidance."""
        steps = self.num_inference_steps
        first, last = steps * self.skip_layer_guidance_start, steps * self.skip_layer_guidance_stop
        return tuple(at for at in range(steps) if first < at < last) if self.skip_guidance_layers else ()

    @property
    def recipe(self) -> Recipe:
        named = {name: getattr(self, name) for name in Recipe._fields if hasattr(self, name)}
        return Recipe(**named, steps=self.num_inference_steps, skip_scale=self.skip_layer_guidance_scale)

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        trained, values = manifest.schedule, {**defaults, **given}
        sampler = checks.choice("sampler", values["sampler"], samplers_for(trained))
        schedules = schedules_for(trained, sampler)
        # A checkpoint's Karras sigmas do not bind a sampler that has none.
        schedule = values["schedule"] if "schedule" in given or values["schedule"] in schedules else schedules[0]
        if schedule not in schedules:
            raise invalid("schedule", schedule, f"with {sampler} it must be one of {', '.join(schedules)}")
        if values["shift"] not in (None, 1) and not isinstance(trained, FlowSchedule):
            raise invalid("shift", values["shift"], "only flow models (SD3, FLUX) have one. Leave it out")
        can_clip = SAMPLERS[sampler].clips and "clip" in manifest.graphs
        if given.get("clip_sample") and not can_clip:
            cause = f"the {sampler} sampler" if "clip" in manifest.graphs else "this model"
            raise invalid("clip_sample", True, f"{cause} does not clip. Leave it out")
        steps = _steps(trained, sampler, given, defaults)
        tokens = values["width"] * values["height"] // manifest.latent.multiple**2
        shift = defaults["shift"] or default_shift(trained, tokens, {**values, **steps}["num_inference_steps"])
        if steps["timesteps"] and not math.isclose(given.get("shift", shift), shift):
            raise invalid("shift", given["shift"], "timesteps are not shifted. Leave it out, or give sigmas instead")
        _require_rescale(manifest, values["guidance_rescale"])
        return {
            "schedule": schedule,
            "clip_sample": values["clip_sample"] and can_clip,
            "shift": given.get("shift", shift),
            "eta": values["eta"] if "eta" in given or SAMPLERS[sampler].has_eta else 0.0,
            **steps,
            "skip_guidance_layers": _skipped_layers(manifest, given.get("skip_guidance_layers")),
        }

    def ignored(self, manifest: Manifest, guided: bool) -> Iterator[Ignored]:
        trained, defaults = manifest.schedule, manifest.defaults
        if manifest.guidance == "none" and self.guidance_scale != defaults.guidance_scale:
            yield Ignored("guidance_scale", "this model has no guidance")
        if self.eta and not SAMPLERS[self.sampler].has_eta:
            yield Ignored("eta", f"the {self.sampler} sampler does not read it")
        if not guided and self.guidance_rescale not in (0, defaults.guidance_rescale):
            yield Ignored("guidance_rescale", "there is no unconditional pass")
        # With Euler, the schedule also decides the scale of the first noise.
        starts = {starts_without_signal(trained, self.sampler, name) for name in (self.schedule, defaults.schedule)}
        schedules = schedules_for(trained, self.sampler)
        usual = defaults.schedule if defaults.schedule in schedules else schedules[0]
        if (self.timesteps or self.sigmas) and self.schedule != usual and len(starts) == 1:
            yield Ignored("schedule", f"the {'sigmas' if self.sigmas else 'timesteps'} take its place")
        if self.skip_guidance_layers and not (guided and self.skipping_steps):
            yield Ignored("skip_guidance_layers", "no guided step lies between its start and stop")
        for name in ("skip_layer_guidance_scale", "skip_layer_guidance_start", "skip_layer_guidance_stop"):
            if not self.skip_guidance_layers and getattr(self, name) != self.options()[name].default:
                yield Ignored(name, "no layers are skipped")


def _steps(trained: Schedule, sampler: str, given: Values, defaults: Values) -> Values:
    """Return the number of steps, and the timesteps or sigmas that they follow.

    The bundle's own hold until a request asks for other ones, another number of steps or another schedule.
    """
    steps = {"timesteps": None, "sigmas": None}
    if steps.keys() <= given.keys():
        raise invalid("sigmas", given["sigmas"], "timesteps are given too, so give only one of the two")
    usual = all(given.get(name, defaults[name]) == defaults[name] for name in ("num_inference_steps", "schedule"))
    source = defaults if usual and steps.keys().isdisjoint(given) else given
    for name, count_of in (("timesteps", _count_timesteps), ("sigmas", _count_sigmas)):
        if (levels := source.get(name)) is not None:
            if not levels or any(level <= lower + 1e-9 for level, lower in pairwise(levels)):
                raise invalid(name, levels, "there must be at least one, and they must fall")
            count = count_of(trained, sampler, levels)
            if (asked := given.get("num_inference_steps", count)) != count:
                raise invalid("num_inference_steps", asked, f"the {name} make {count}, so give only one of the two")
            return steps | {name: levels, "num_inference_steps": count}
    return steps


def _count_timesteps(trained: Schedule, _: str, timesteps: tuple[float, ...]) -> int:
    low, high = (1, trained.train_timesteps) if isinstance(trained, FlowSchedule) else (0, trained.train_timesteps - 1)
    if not low <= timesteps[-1] <= timesteps[0] <= high:
        raise invalid("timesteps", timesteps, f"this model's are from {low} to {high}")
    return len(timesteps)


def _count_sigmas(trained: Schedule, sampler: str, sigmas: tuple[float, ...]) -> int:
    if grid_for(trained, sampler).at_sigmas is None:
        raise invalid("sigmas", sigmas, f"the {sampler} sampler takes none. Give timesteps")
    if isinstance(trained, FlowSchedule):
        if not 1e-9 < sigmas[-1] <= sigmas[0] <= 1:
            raise invalid("sigmas", sigmas, "they must be at most 1 and stay above 0, which is added last")
        return len(sigmas)
    if len(sigmas) < 2:
        raise invalid("sigmas", sigmas, "for a UNet they must include the level that the last step reaches. Add a 0")
    return len(sigmas) - 1


def _require_rescale(manifest: Manifest, amount: float) -> None:
    if not amount or "rescale" in manifest.graphs:
        return
    if isinstance(manifest.schedule, FlowSchedule):
        raise invalid("guidance_rescale", amount, "it is for UNets, not flow models (SD3, FLUX). Leave it out")
    if manifest.guidance == "classifier_free":
        cause = f"this bundle, from {manifest.exported_by}, has no graph for it"
        raise invalid("guidance_rescale", amount, f"{cause}. Export the model again, or leave it out")


def _skipped_layers(manifest: Manifest, layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if not layers:
        return None
    if "skip_layers" not in manifest.graphs:
        raise invalid("skip_guidance_layers", layers, "only SD3 and SD3.5 can skip layers. Leave it out")
    if max(layers) >= (count := int(manifest.graphs["skip_layers"].inputs["kept"].shape[1])):
        raise invalid("skip_guidance_layers", layers, f"this model's layers are numbered from 0 to {count - 1}")
    return tuple(sorted(set(layers)))
