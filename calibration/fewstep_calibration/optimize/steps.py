"""The steps after the export. Each calls another command, and the manifest lists the finished ones for resuming."""

import functools
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

import fewstep
from fewstep import BackendError, BundleError, NonFiniteError, RequestError
from fewstep.backends import PROVIDERS, gpus, open_backend
from fewstep.bundle import Bundle
from fewstep.errors import how_to_install
from fewstep.manifest import Manifest
from fewstep.manifest.plans import Coverage
from fewstep.manifest.presets import Preset, Recipe
from fewstep.metrics import MAX_PSNR
from fewstep.request.planning import plan_for
from fewstep.request.settings import resolve
from fewstep_calibration.bench import generate_with, prompt_for, time_runs
from fewstep_calibration.optimize.report import Measured, Optimization
from fewstep_calibration.optimize.request import Request
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.tune import tune
from fewstep_calibration.verify import verify

# Independent errors add as squares, so a variant this far above the budget leaves half of it to a plan.
PLAN_SHARE_DB = 3.0
# A plan that falls short on unseen pictures is fitted again, to aim higher by its shortfall and this much.
RETRY_DB, ATTEMPTS = 1.0, 3
# What fp8 gained on an H100. It ranks the presets where they cannot be timed.
ASSUMED_8_BIT_GAIN = 1.2
TIMED_RUNS = 5


class Machine(NamedTuple):
    """Where the work is done."""

    backend: str
    device: str
    low_memory: bool
    is_target: bool  # whether that is the kind of device that the bundle is for


def plan_name(precision: str) -> str:
    return f"optimized-{precision}"


@dataclass
class Steps:
    bundle: Bundle
    request: Request
    recipe: Recipe
    covers: Coverage
    machine: Machine
    pictures: int
    quick: bool
    progress: bool
    _notes: list[str] = field(default_factory=list)
    _built: list[str] = field(default_factory=list)
    _seconds: dict[tuple[str, str | None], float] = field(default_factory=dict)

    def run(self) -> Optimization:
        """The exported precision comes first, since tuning and every other machine need it."""
        exported = self._manifest.precision
        self._build(exported)
        plain = self._preset(exported)
        for precision in self._variants():
            try:
                worthwhile = self._calibrate(precision, with_plan=bool(plain and plain.plan))
                if worthwhile and (preset := self._preset(precision)) and self._ranked()[0] == preset:
                    break
            except (BackendError, BundleError, NonFiniteError) as error:
                self._notes.append(f"{precision} is not used. {error}")
        self._seconds.clear()  # the machine's load may have changed since the first was timed
        self._change(presets=self._ranked())
        after, *others = map(self._measured, self._manifest.presets)
        return Optimization(
            gpu=self.recipe.gpu,
            min_psnr=self.recipe.min_psnr,
            before=self._measured(Preset(exported, None, None)),
            after=after,
            others=[each for each in others if each.psnr is not None],
            covers=self._manifest.plans[after.plan].covers if after.plan else None,
            built=list(dict.fromkeys(self._built)),
            notes=list(dict.fromkeys(self._notes)),
        )

    @property
    def _manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def _backend_options(self) -> dict[str, Any]:
        return {"backend": self.machine.backend, "device": self.machine.device, "low_memory": self.machine.low_memory}

    def _variants(self) -> list[str]:
        """Return the 8-bit precisions to try, the best first."""
        if self.recipe.gpu and self.machine.is_target:
            with closing(open_backend(self.machine.backend, self.machine.device, self.bundle.files())) as backend:
                if PROVIDERS[backend.name, "cuda"].simulates_8_bits:
                    self._notes.append(f"8 bits are not used, since {backend.name} only simulates them on a GPU.")
                    return []
        return ["fp8", "int8"] if (self.recipe.gpu or 0) >= gpus.FP8_CAPABILITY else ["int8"]

    @functools.cached_property
    def _build_function(self) -> Callable[..., Any] | None:
        """`build`, if there are engines to build and a TensorRT that can."""
        if not self.recipe.gpu or (self.machine.is_target and self.machine.backend not in ("auto", "tensorrt")):
            return None
        try:
            from fewstep_export.engines.build import build
            from fewstep_export.engines.targets import choose_toolchain

            choose_toolchain(f"sm{self.recipe.gpu}", set())
            return build
        except ImportError:
            reason = f"For those, {how_to_install('tensorrt', 'tensorrt-rtx')}."
        except BackendError as error:
            reason = str(error)
        self._announce(f"build (skipped). {reason}")  # now, since the notes come only after the long part
        self._notes.append(f"No engines were built. {reason}")
        return None

    def _build(self, precision: str) -> None:
        """Build on a resumed run too, as TensorRT may have changed. Current engines are reused, and checked once."""
        if self._build_function:
            self._announce(step := f"build {precision}")
            report = self._build_function(
                self.bundle.root,
                precision=precision,
                sizes=[(self._manifest.defaults.width, self._manifest.defaults.height), *self.covers.sizes],
                gpu=f"sm{self.recipe.gpu}",
                check=step not in self._manifest.finished,
                progress=self.progress,
            )
            self._built += report.seconds
            self._notes += [f"In the {precision} engines, {fault}" for fault in report.faults]
            self._finish(step)

    def _calibrate(self, precision: str, *, with_plan: bool) -> bool:
        """Make a variant and its engines, and return whether it is worth a preset."""
        budget = min(self.recipe.min_psnr + PLAN_SHARE_DB * with_plan, MAX_PSNR)
        if self._is_due(step := f"calibrate {precision}"):
            calibrate(
                self.bundle.root,
                precision,
                self.request.prompts,
                min_psnr=budget,
                pictures=self.pictures // 2,
                settings=self.request.steering,
                for_gpu=self.recipe.gpu is not None,
                progress=self.progress,
                **self._backend_options,
            )
            self._finish(step)
        score = variant.score if (variant := self._manifest.variants.get(precision)) else None
        if not (score and score.met and score.min_psnr >= budget):
            why = ", which it needs if a plan is to add its own error" * with_plan
            self._notes.append(f"{precision} is not used: it does not keep {budget:g} dB{why}.")
            return False
        self._build(precision)
        if self.machine.is_target and f"verify {precision}" not in self._manifest.finished:
            ratio = self._time(precision, None) / self._time(self._manifest.precision, None)
            if ratio >= 1:
                self._notes.append(f"{precision} is not used: here it takes {ratio:.2f} times as long.")
                return False
        return True

    def _preset(self, precision: str) -> Preset | None:
        """Find and record the fastest preset of a precision that keeps the budget. Return it, if there is one."""
        if (step := f"verify {precision}") not in self._manifest.finished:
            if found := self._with_plan(precision) or self._without_plan(precision):
                self._finish(step, presets=(*self._manifest.presets, found))
            else:
                self._finish(step)
        preset = next((preset for preset in self._manifest.presets if preset.precision == precision), None)
        if preset is None:
            self._notes.append(f"{precision} is not used: on unseen pictures it misses the budget.")
        elif preset.plan is None:
            self._notes.append(f"{precision} has no plan within the budget.")
        return preset

    def _with_plan(self, precision: str) -> Preset | None:
        name, aim = plan_name(precision), self.recipe.min_psnr
        for attempt in range(1, ATTEMPTS + 1):
            if self._is_due(step := f"tune {precision}" + f", attempt {attempt}" * (attempt > 1)):
                self._drop_plan(name)
                self._tune(precision, min(aim, MAX_PSNR))
                self._finish(step)
            if name not in self._manifest.plans:
                return None
            preset, shortfall = self._judged(
                precision, name, fmean(fit.psnr for fit in self._manifest.plans[name].fits)
            )
            if shortfall <= 0:
                return preset
            aim += shortfall + RETRY_DB
        self._drop_plan(name)
        return None

    def _without_plan(self, precision: str) -> Preset | None:
        if not ((variant := self._manifest.variants.get(precision)) and variant.score):
            return Preset(precision, None, None)
        preset, shortfall = self._judged(precision, None, variant.score.psnr)
        return preset if shortfall <= 0 else None

    def _tune(self, precision: str, aim: float) -> None:
        try:
            tune(
                self.bundle.root,
                self.request.prompts,
                name=plan_name(precision),
                min_psnr=aim,
                settings=self.request.steering,
                steps=self.covers.num_inference_steps,
                guidance=self.covers.guidance_scale,
                sizes=self.covers.sizes,
                pictures=self.pictures,
                quick=self.quick,
                precision=precision,
                progress=self.progress,
                **self._backend_options,
            )
        except RequestError as error:  # the request was checked at the start, so it is the model that has no plan
            self._notes.append(f"Tuning {precision}: {error}")

    def _judged(self, precision: str, plan: str | None, recorded: float) -> tuple[Preset, float]:
        """Return a preset and its shortfall. Its PSNR is the mean of the `recorded` one and that of new pictures."""
        self._announce(f"verify {precision}")
        found = verify(
            self.bundle.root,
            self.request.prompts,
            min_psnr=0,
            pictures=self.pictures // 4,
            settings=self.request.steering,
            precision=precision,
            plan=plan or "",
            progress=self.progress,
            **self._backend_options,
        )
        if not found.passed:
            raise BackendError(" ".join(found.notes))
        psnr = fmean([recorded, fmean(check.quality.psnr for check in found.checks if check.quality)])
        preset = Preset(precision, plan, round(psnr, 2))
        if precision in self._manifest.variants:
            preset = replace(preset, device="cuda" if self.recipe.gpu else "cpu")
        return preset, self.recipe.min_psnr - psnr

    def _measured(self, preset: Preset) -> Measured:
        (picture,) = resolve(self._manifest, "", {"plan": preset.plan})
        seconds = self._time(preset.precision, preset.plan) if self.machine.is_target else None
        return Measured(preset.precision, preset.plan, plan_for(self.bundle, picture).cost, seconds, preset.psnr)

    def _ranked(self) -> tuple[Preset, ...]:
        def cost(preset: Preset) -> float:
            measured = self._measured(preset)
            return measured.seconds or measured.evaluations / (ASSUMED_8_BIT_GAIN if preset.device else 1)

        return tuple(sorted(self._manifest.presets, key=cost))

    def _time(self, precision: str, plan: str | None) -> float:
        """Return the quickest of a few pictures, which other work on the machine disturbs least."""
        if (precision, plan) not in self._seconds:
            self._announce(f"time {Preset(precision, plan, None)}")
            with fewstep.load(
                self.bundle.root, precision=precision, plan=plan or "", **self._backend_options
            ) as pipeline:
                generate = functools.partial(generate_with, pipeline, {})
                generate(prompt_for(0))
                self._seconds[precision, plan] = time_runs(lambda prompt: generate(prompt).timings, TIMED_RUNS).fastest
        return self._seconds[precision, plan]

    def _is_due(self, step: str) -> bool:
        """Announce a step, and return whether it has yet to be done."""
        finished = step in self._manifest.finished
        self._announce(step + " (done earlier)" * finished)
        return not finished

    def _announce(self, step: str) -> None:
        if self.progress:
            print(f"Step: {step}", file=sys.stderr)

    def _finish(self, step: str, **changes: Any) -> None:
        self._change(finished=tuple(dict.fromkeys([*self._manifest.finished, step])), **changes)

    def _drop_plan(self, name: str) -> None:
        self.bundle.update(
            lambda m: replace(m, plans={other: plan for other, plan in m.plans.items() if other != name})
        )

    def _change(self, **changes: Any) -> None:
        """Update the manifest, which also reads in what the other commands have written to it."""
        self.bundle.update(lambda manifest: replace(manifest, **changes))
