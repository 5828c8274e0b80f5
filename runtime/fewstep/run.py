"""A request on its way through the stages, as an iterator over its steps."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from fewstep.backends.base import Stopwatch, Tensor
from fewstep.errors import Cancelled, FewstepError
from fewstep.request.latents import BatchNoise, Floats
from fewstep.request.settings import Settings, ignored
from fewstep.result import Result, Step, Truncation, to_image
from fewstep.sampling.plan import Plan
from fewstep.stages import Stages
from fewstep.stages.conditioning import Conditioning
from fewstep.stages.control import Steering
from fewstep.stages.denoising import Trajectory
from fewstep.stages.executor import Checksum
from fewstep.stages.references import encode_references

OutputType = Literal["pil", "np", "latent", "device"]
STAGES = ("encode", "condition", "denoise", "decode")
# How far the host may run ahead of the device, beyond one step. That bounds the work that cancelling wastes, and how
# early a step is reported. A loop that is shorter than this is queued whole.
LEAD_SECONDS = 0.25


class Run:
    """Iterate over it for each `Step`, and call `finish` for the result.

    It holds the device from a batch's first step to its last, so close a run that you leave, as `with` does.
    Only one thread at a time may use it.
    """

    def __init__(self, work: "Work") -> None:
        # The generator does not refer back to this, so dropping a run frees the device at once.
        self._work, self._steps = work, work.steps()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        return next(self._steps)

    def finish(self) -> Result:
        """Take the steps that are left, and return the result."""
        for _ in self._steps:
            pass
        if self._work.result is None:
            raise Cancelled("This run was closed, or failed, before its last step. Start another.")
        return self._work.result

    def close(self) -> None:
        """Stop, and free the device for other requests."""
        self._steps.close()


@dataclass
class Work:
    """Pictures that share a batch key, and what has been made of them so far."""

    stages: Stages
    pictures: Sequence[Settings]
    plans: Sequence[Plan]
    start: Floats | None
    batch_size: int
    output_type: OutputType
    result: Result | None = None
    # What each batch has made: on the host, or tensors where the output stays on the device.
    _pixels: list[Any] = field(default_factory=list)
    _latents: list[Any] = field(default_factory=list)
    _truncated: list[Truncation] = field(default_factory=list)
    _timings: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def steps(self) -> Generator[Step, None, None]:
        started, stages, count = time.perf_counter(), self.stages, len(self.pictures)
        for first in range(0, count, self.batch_size):
            stages.require_open()  # a forked child may have inherited the lock, held
            with stages.lock.held():
                stages.require_open()
                with closing(stages.executor.backend.stopwatch()) as stopwatch:
                    yield from self._batch(range(first, min(first + self.batch_size, count)), stopwatch)
                if first + self.batch_size >= count and self._on_device:
                    images, latents = self._device_outputs()
        if not self._on_device:
            images, latents = self._host_images(), np.concatenate(self._latents)
        unused = list(dict.fromkeys(each for picture in self.pictures for each in ignored(stages.manifest, picture)))
        timings = {**self._timings, "total": time.perf_counter() - started}
        self.result = Result(images, list(self.pictures), latents, self._truncated, unused, timings)

    @property
    def _on_device(self) -> bool:
        return self.output_type in ("latent", "device")

    def _device_outputs(self) -> tuple[Any, Any]:
        backend = self.stages.executor.backend
        latents = backend.to_dlpack(backend.concat(self._latents))
        return backend.to_dlpack(backend.concat(self._pixels)) if self._pixels else latents, latents

    def _host_images(self) -> Any:
        pixels = [array for batch in self._pixels for array in batch]
        if self.output_type == "np":
            return np.stack([array[..., :3] for array in pixels]) / np.float32(255)
        return [to_image(*pair, self.stages.precision) for pair in zip(pixels, self.pictures, strict=True)]

    def _batch(self, batch: range, stopwatch: Stopwatch) -> Iterator[Step]:
        """Queue all the stages, and only then wait for what they make."""
        stages, manifest, part = self.stages, self.stages.manifest, slice(batch.start, batch.stop)
        pictures, plans, executor = self.pictures[part], self.plans[part], stages.executor
        timesteps = [evaluation.timestep for evaluation in plans[0].evaluations]

        def end_stage(checksums: Sequence[Checksum] = ()) -> None:
            executor.expect_finite(checksums)
            stopwatch.mark([checksum for _, checksum in executor.unchecked])

        executor.unchecked = []  # a cancelled batch may have left some
        stopwatch.mark([])
        loras = stages.loras.inputs(pictures[0].loras)
        prompts = stages.encoder.encode(pictures, loras, negative=plans[0].guided)
        prompts = stages.image_prompts.added_to(prompts, pictures)
        noise = BatchNoise(manifest, pictures, None if self.start is None else self.start[part])
        images = stages.autoencoder.encode(pictures, noise)
        hints = stages.hints.of(pictures, noise.controls)
        references = encode_references(manifest, stages.autoencoder, executor.backend, pictures)
        end_stage(
            [(name, e.outputs["checksum"]) for row in prompts for name, e in row.items() if "checksum" in e.outputs]
        )

        condition = partial(Conditioning, executor, manifest.wiring, pictures, prompts, timesteps, loras.inputs)
        conditioning = condition("conditioning", references)
        steering = Steering(manifest, executor, pictures, hints, stages.hints.zeros, condition, len(timesteps))
        end_stage(conditioning.checksums + steering.take_checksums())

        executor.together = ["denoiser", *steering.graphs]
        trajectory = Trajectory(executor, conditioning, steering, plans, noise, images)
        workload = trajectory.latents.shape, plans[0].guided, *steering.graphs, *(x.shape for x in references.values())
        yield from self._denoise(trajectory, steering, timesteps, batch, stages.step_seconds.get(workload, math.inf))
        end_stage([("denoiser", trajectory.checksum)])

        self._decode(trajectory.latents, pictures)
        end_stage()

        seconds = dict(zip(STAGES, stopwatch.intervals(), strict=True))
        stages.step_seconds[workload] = seconds["denoise"] / len(timesteps)
        for name in STAGES:
            self._timings[name] += seconds[name]
        self._truncated += [
            Truncation(batch[row % len(batch)], name, row >= len(batch), encoding.truncated)
            for row, encoded in enumerate(prompts)
            for name, encoding in encoded.items()
            if encoding.truncated
        ]

    def _denoise(
        self, trajectory: Trajectory, steering: Steering, timesteps: Sequence[float], batch: range, step_seconds: float
    ) -> Iterator[Step]:
        stages, executor, pictures = self.stages, self.stages.executor, self.pictures[batch.start : batch.stop]
        # A `Step` reaches the trajectory only through this, which is emptied after it. So an old one holds no device
        # memory, and cannot use the device during another request's turn.
        live: list[tuple[int, Trajectory]] = []

        def current(index: int, grace: int = 0) -> Trajectory:
            stages.require_open()
            if not live or live[0][0] > index + grace:
                raise FewstepError(f"Step {index} has passed. Ask for its latents or preview before the next step.")
            return live[0][1]

        def latents(index: int) -> Floats:
            return executor.backend.download(current(index).latents).copy()

        def queue_preview(index: int) -> Callable[[], list[Image.Image]]:
            executor.expect_finite([("denoiser", current(index).checksum)])
            fetch = stages.autoencoder.queue_decoding(current(index).denoised(index), pictures)

            def images() -> list[Image.Image]:
                current(index, grace=1)
                return list(map(Image.fromarray, fetch()))

            return images

        queued, unchecked = deque([trajectory.checksum]), executor.unchecked
        for index in trajectory:
            if steered := steering.take_checksums():  # a ControlNet is at fault only if its input was finite
                executor.expect_finite([("denoiser", queued[-1]), *steered])
            queued.append(trajectory.checksum)
            if (len(queued) - 1) * step_seconds > LEAD_SECONDS:  # the newest step stays queued, so the device is busy
                executor.backend.wait(queued.popleft())
            live.append((index, trajectory))
            views = partial(latents, index), partial(queue_preview, index)
            try:
                yield Step(index, len(timesteps), timesteps[index], batch, *views)
            finally:
                live.clear()
            stages.require_open()
            executor.unchecked = unchecked  # the caller may have made a request of its own

    def _decode(self, latents: Tensor, pictures: Sequence[Settings]) -> None:
        autoencoder, executor = self.stages.autoencoder, self.stages.executor
        if self._on_device:
            self._latents.append(latents)
            if self.output_type != "latent":
                self._pixels.append(autoencoder.decode_on_device(latents, pictures))
            executor.require_finite()
        else:
            fetch = autoencoder.queue_decoding(latents, pictures)
            self._latents.append(executor.backend.download(latents))  # while the decoder runs
            self._pixels.append(fetch())
