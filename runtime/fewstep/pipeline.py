"""From prompts to pictures: one pipeline for every model and back end."""

import dataclasses
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, Unpack, get_args

from numpy.typing import ArrayLike

from fewstep import checks
from fewstep.bundle import Bundle
from fewstep.errors import RequestError, invalid
from fewstep.lora.registry import checked_locations
from fewstep.presets import open_preset, presets_for
from fewstep.request.batching import batch_size
from fewstep.request.coverage import require_covered
from fewstep.request.keywords import Options
from fewstep.request.latents import checked_latents
from fewstep.request.planning import plan_for
from fewstep.request.settings import Settings, resolve
from fewstep.result import Result, Step
from fewstep.run import OutputType, Run, Work
from fewstep.sampling.plan import Plan
from fewstep.stages import Stages, forks
from fewstep.stages.executor import Executor

Callback = Callable[[Step], object]
Prompts = str | Sequence[str] | None

# `load` loads these and the text encoders. Only some requests need the other graphs, which load on first use.
_ALWAYS_RUN = ("conditioning", "denoiser", "step", "decoder")


def load(
    bundle: str | os.PathLike[str] | Bundle,
    *,
    backend: str = "auto",
    device: str | None = None,
    precision: str | None = None,
    plan: str | None = None,
    exact: bool = False,
    trust: str | None = None,
    loras: Mapping[str, str | os.PathLike[str]] | None = None,
    low_memory: bool = False,
) -> "Pipeline":
    """Open a bundle on a back end.

    Args:
        bundle: The folder that `fewstep export` or `optimize` wrote, or as text a Hub id, `owner/name[@revision]`.
        backend: "tensorrt", "xla" or "onnxruntime". "auto" takes the first that can run the bundle on the device.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or the CPU if there is none.
        precision: The exported one, or an "int8" or "fp8" variant from `fewstep calibrate`. By default, what
            `fewstep optimize` chose if it suits this machine, and otherwise as exported.
        plan: A plan from `fewstep tune`, for requests that name none. Those that it does not cover go without.
            By default, what `fewstep optimize` chose for the precision; "" is none.
        exact: Go without what `fewstep optimize` chose: run as exported, with no plan.
        trust: The owner of a bundle on the Hub, to allow its engines, which are native code.
        loras: LoRA files, folders or Hub ids, by name. A request applies only those that it names.
        low_memory: Hold one network at a time, and load each again for each batch.
    """
    loras = checked_locations(loras)
    forks.require_startable()
    opened = bundle if isinstance(bundle, Bundle) else Bundle(bundle, trust)
    presets = presets_for(opened, precision, plan, exact=checks.FLAG.check("exact", exact))
    if plan:
        checks.choice("plan", plan, opened.manifest.plans)
    chosen = open_preset(opened, presets, backend, device)
    executor = Executor(chosen.backend, opened.graphs(chosen.precision), low_memory=low_memory)
    try:
        opened.hold()
        pipeline = Pipeline(opened, executor, chosen.precision, chosen.plan)
        for name, location in loras.items():
            pipeline.loras.add(name, location)
        for name, wiring in opened.manifest.wiring.items():
            if (name in _ALWAYS_RUN or wiring.role == "text_encoder") and not low_memory:
                executor.program(name)
    except BaseException:
        opened.release()
        executor.close()
        raise
    return pipeline


class Pipeline:
    """A loaded bundle. Threads may share one; their batches take turns on the device."""

    def __init__(self, bundle: Bundle, executor: Executor, precision: str, plan: str | None = None) -> None:
        self.bundle, self.executor, self.precision, self.plan = bundle, executor, precision, plan
        self.stages = Stages(bundle, executor, precision)
        self.loras = self.stages.loras
        # Waiting requests queue here, where they hold none of the event loop's threads and can be cancelled unstarted.
        self._async_thread = ThreadPoolExecutor(1, "fewstep")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights, buffers and cached prompts, once the batch that is on the device has ended."""
        self.stages.close()
        self.bundle.release()

    def generate(
        self,
        prompt: Prompts = None,
        *,
        latents: ArrayLike | None = None,
        output_type: OutputType = "pil",
        callback_on_step_end: Callback | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Make pictures.

        Args:
            prompt: What to draw, or a list of prompts. A model that reads no text takes none.
            latents: The starting noise, as (pictures, channels, height, width), in place of the seeds'.
            output_type: What the result's `images` is. "pil": a list of PIL images. "np": a float32 array of
                (pictures, height, width, 3), from 0 to 1. "device": a uint8 array of that shape on the device, with
                DLPack. "latent": the final latents on the device, with no decoding.
            callback_on_step_end: A function that is given each `Step`, to watch or to cancel.
            options: Size, steps, guidance, seeds and the rest. `fewstep.Options` describes each.
        """
        pictures = self.prepare(prompt, **options)
        return self.render(
            pictures, latents=latents, output_type=output_type, callback_on_step_end=callback_on_step_end
        )

    async def generate_async(
        self,
        prompt: Prompts = None,
        *,
        latents: ArrayLike | None = None,
        output_type: OutputType = "pil",
        callback_on_step_end: Callback | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """`generate` on another thread, where the callback runs too. A task that is cancelled stops between steps."""
        import asyncio  # slow to import, and already loaded by whoever calls this

        _check_callback(callback_on_step_end)
        cancelled = threading.Event()

        def after(step: Step) -> None:
            if cancelled.is_set():
                step.cancel()
            if callback_on_step_end:
                callback_on_step_end(step)

        self.stages.require_open()
        pictures = await asyncio.to_thread(self.prepare, prompt, **options)
        render = partial(self.render, pictures, latents=latents, output_type=output_type, callback_on_step_end=after)
        try:
            return await asyncio.wrap_future(self._async_thread.submit(render))
        finally:
            cancelled.set()

    def start(
        self,
        prompt: Prompts = None,
        *,
        latents: ArrayLike | None = None,
        output_type: OutputType = "pil",
        **options: Unpack[Options],
    ) -> Run:
        """Check a request, and return a `Run` to iterate over and finish. The arguments are those of `generate`."""
        return self.run(self.prepare(prompt, **options), latents=latents, output_type=output_type)

    def prepare(self, prompt: Prompts = None, **options: Unpack[Options]) -> list[Settings]:
        """Check a request and return the settings of each picture, without touching the device.

        It takes `prompt` and the `options` of `generate`.
        """
        pictures = resolve(self.bundle.manifest, prompt, options, self.plan)
        self.loras.check(pictures[0].loras)
        if pictures[0].plan:
            try:
                digests = {name: self.loras.digest(name) for name in pictures[0].loras}
                require_covered(self.bundle.manifest, pictures[0], digests)
            except RequestError:
                if options.get("plan"):
                    raise
                pictures = [dataclasses.replace(picture, plan=None) for picture in pictures]
        steps = len(plan_for(self.bundle, pictures[0]).evaluations)
        for controlnet in pictures[0].control_image:
            pictures[0].controlled_steps(controlnet, steps)  # raises if there are none
        self.stages.encoder.check(pictures)
        self.batch_size(pictures[0])  # raises if no engine takes this size
        return pictures

    def batch_key(self, picture: Settings) -> Hashable:
        """Return a value that is equal for pictures, from `prepare`, that can be rendered together."""
        return picture.batch_key, plan_for(self.bundle, picture).skeleton

    def batch_size(self, picture: Settings) -> int:
        """Return how many pictures like this one, from `prepare`, go through the networks at once."""
        backend, graphs = self.executor.backend, self.executor.graphs
        return batch_size(lambda name: backend.shape_ranges(graphs[name]), self.bundle.manifest.latent, picture)

    def render(
        self,
        pictures: Sequence[Settings],
        *,
        latents: ArrayLike | None = None,
        output_type: OutputType = "pil",
        plans: Sequence[Plan] | None = None,
        callback_on_step_end: Callback | None = None,
    ) -> Result:
        """Make pictures from `prepare` that share a `batch_key`. The arguments are those of `run` and `generate`."""
        _check_callback(callback_on_step_end)
        with self.run(pictures, latents=latents, output_type=output_type, plans=plans) as run:
            if callback_on_step_end:
                for step in run:
                    callback_on_step_end(step)
            return run.finish()

    def run(
        self,
        pictures: Sequence[Settings],
        *,
        latents: ArrayLike | None = None,
        output_type: OutputType = "pil",
        plans: Sequence[Plan] | None = None,
    ) -> Run:
        """Return a run of pictures from `prepare` that share a `batch_key`. `plans` replaces their own."""
        checks.choice("output_type", output_type, get_args(OutputType))
        plans = plans or [plan_for(self.bundle, picture) for picture in pictures]
        if len(keys := {(each.batch_key, plan.skeleton) for each, plan in zip(pictures, plans, strict=True)}) != 1:
            raise RequestError(f"These pictures have {len(keys)} batch keys; render one group of equal keys at a time.")
        start = None if latents is None else checked_latents(latents, self.bundle.manifest.latent, pictures)
        return Run(Work(self.stages, pictures, plans, start, self.batch_size(pictures[0]), output_type))


def _check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise invalid("callback_on_step_end", callback, "give a function of a Step")
    if inspect.iscoroutinefunction(callback):
        rule = "nothing would await it. Give a plain function, which can call `loop.call_soon_threadsafe`"
        raise invalid("callback_on_step_end", callback, rule)
