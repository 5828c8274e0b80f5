"""From prompts to pictures: one pipeline for every model and back end."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from fewstep.backends import open_backend
from fewstep.backends.base import Tensor
from fewstep.bundle import Bundle
from fewstep.conditioning import Conditioning
from fewstep.errors import FewstepError, RequestError
from fewstep.networks import Networks
from fewstep.noise import Noise
from fewstep.planning import plan_for
from fewstep.prompts import Encoded, PromptEncoder
from fewstep.result import Result, Step, Truncation, to_image
from fewstep.sampling.loop import Trajectory
from fewstep.sampling.plan import Plan, Source
from fewstep.settings import Options, Settings, Texts, resolve

Callback = Callable[[Step], object]

# Larger batches only cost memory: a GPU is full at about this many pixels.
BATCH_PIXELS = 4 * 1024 * 1024
MAX_BATCH = 16


def load(
    bundle: str | os.PathLike[str],
    *,
    backend: str = "auto",
    device: str | None = None,
    precision: str | None = None,
    plan: str | None = None,
    low_memory: bool = False,
) -> "Pipeline":
    """Open a bundle on a back end. `plan` names the fitted plan for requests that name none."""
    opened = Bundle(bundle)
    graphs = opened.graphs(precision)
    precision = precision or opened.precisions[0]
    networks = Networks(open_backend(backend, device, opened, precision), graphs, low_memory=low_memory)
    try:
        pipeline = Pipeline(opened, networks, precision, plan)
        if plan is not None:
            resolve(opened.manifest, "", {"plan": plan})
        if not low_memory:
            for name in graphs:
                networks.program(name)
    except BaseException:
        networks.close()
        raise
    return pipeline


class Pipeline:
    """A loaded bundle. Threads may share one; their requests take turns on the device."""

    def __init__(self, bundle: Bundle, networks: Networks, precision: str, plan: str | None = None) -> None:
        self.bundle, self.networks, self.precision, self.plan = bundle, networks, precision, plan
        self.encoder = PromptEncoder(bundle, networks)
        self._lock = threading.RLock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights, buffers and cached prompts."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self.encoder.clear()
                self.networks.close()

    def generate(
        self,
        prompt: Texts,
        *,
        latents: ArrayLike | None = None,
        callback_on_step_end: Callback | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Make `num_images_per_prompt` pictures of each prompt. Picture i uses `seed + i`."""
        return self.render(self.prepare(prompt, **options), latents=latents, callback_on_step_end=callback_on_step_end)

    def prepare(self, prompt: Texts, **options: Unpack[Options]) -> list[Settings]:
        """Check a request and return the settings of its pictures, without touching the device."""
        if options.get("plan") is None:
            options["plan"] = self.plan
        pictures = resolve(self.bundle.manifest, prompt, options)
        for picture in pictures:
            plan_for(self.bundle, picture, self.precision)
        self.batch_size(pictures[0])
        return pictures

    def batch_key(self, picture: Settings) -> Hashable:
        """Pictures with equal keys can be rendered together."""
        plan = plan_for(self.bundle, picture, self.precision)
        return picture.width, picture.height, picture.max_sequence_length, plan.skeleton

    def batch_size(self, picture: Settings) -> int:
        """Return how many pictures like this one go through the networks at once."""
        scale = self.bundle.manifest.latent.scale
        profiles = self.networks.backend.shape_ranges(self.networks.graphs["decoder"])
        spans = [
            [[cells * scale for cells in ranges[f"latent_{side}"]] for side in ("width", "height")]
            for ranges in profiles
        ]
        batches = [
            ranges["batch"][1]
            for ranges, (widths, heights) in zip(profiles, spans, strict=True)
            if widths[0] <= picture.width <= widths[1] and heights[0] <= picture.height <= heights[1]
        ]
        if not batches:
            size = f"{picture.width}x{picture.height}"
            built = ", ".join(
                " to ".join(dict.fromkeys(f"{w}x{h}" for w, h in zip(*span, strict=True))) for span in spans
            )
            raise RequestError(
                f"The engines are for {built}, not {size}. Use one of those, or run `fewstep build --size {size}`."
            )
        return max(1, min(max(batches), MAX_BATCH, BATCH_PIXELS // (picture.width * picture.height)))

    def render(
        self,
        pictures: Sequence[Settings],
        *,
        latents: ArrayLike | None = None,
        plans: Sequence[Plan] | None = None,
        callback_on_step_end: Callback | None = None,
    ) -> Result:
        """Make pictures from `prepare` that share a `batch_key`. `plans` replaces the ones that they name."""
        started = time.perf_counter()
        plans = plans or [plan_for(self.bundle, picture, self.precision) for picture in pictures]
        keys = {
            (p.width, p.height, p.max_sequence_length, plan.skeleton) for p, plan in zip(pictures, plans, strict=True)
        }
        if len(keys) != 1:
            raise RequestError(f"These pictures have {len(keys)} batch keys; render one group of equal keys at a time.")
        start = None if latents is None else self._checked_latents(latents, pictures)
        size, timings = self.batch_size(pictures[0]), Counter[str]()
        pixels, finished, truncated = [], [], []
        for first in range(0, len(pictures), size):
            batch = range(first, min(first + size, len(pictures)))
            settings, batch_plans = pictures[first : batch.stop], plans[first : batch.stop]
            with self._lock:
                if self._closed:
                    raise FewstepError("This pipeline is closed. Open another with `fewstep.load`.")
                with self._stage(timings, "encode") as checksums:
                    prompts = self.encoder.encode(settings, negative=plans[0].guided)
                    noise = self.noise(settings, plans[0], None if start is None else start[first : batch.stop])
                    checksums += [(name, e.outputs["checksum"]) for row in prompts for name, e in row.items()]
                with self._stage(timings, "condition") as checksums:
                    timesteps = [evaluation.timestep for evaluation in plans[0].evaluations]
                    conditioning = Conditioning(self.networks, settings, prompts, timesteps)
                    checksums += conditioning.checksums
                with self._stage(timings, "denoise") as checksums:
                    trajectory = Trajectory(self.networks, conditioning, batch_plans, noise)
                    for index in trajectory:
                        if callback_on_step_end:
                            self.networks.require_finite([("denoiser", trajectory.checksum)])  # waits for the device
                            callback_on_step_end(self._step(trajectory, index, timesteps, batch))
                    checksums.append(("denoiser", trajectory.checksum))
                with self._stage(timings, "decode"):
                    pixels += list(self.decode(trajectory.latents))
                    finished.append(self.networks.backend.download(trajectory.latents))
            truncated += _truncations(prompts, batch)
        images = [to_image(array, picture, self.precision) for array, picture in zip(pixels, pictures, strict=True)]
        total = time.perf_counter() - started
        return Result(images, list(pictures), np.concatenate(finished), truncated, {**timings, "total": total})

    def noise(
        self, pictures: Sequence[Settings], plan: Plan, start: NDArray[np.float32] | None = None
    ) -> dict[tuple[Source, int], NDArray[np.float32]]:
        """Draw all the noise that a plan uses. As in diffusers, given latents stand in for a draw that is not made."""
        draws = 1 + max(term.index for terms in plan.sums for term in terms if term.source == "noise")
        streams, shape = [Noise(picture.seed) for picture in pictures], self._latent_shape(pictures[0])
        return {
            ("noise", draw): start if draw == 0 and start is not None else np.stack([s.draw(shape) for s in streams])
            for draw in range(draws)
        }

    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        """Return the pixels of latents on the device, as pictures, rows, columns and RGB."""
        outputs = self.networks.run("decoder", {"latents": latents})
        self.networks.require_finite([("decoder", outputs["checksum"])])
        return self.networks.backend.download(outputs["pixels"])

    @contextmanager
    def _stage(self, timings: Counter[str], name: str) -> Iterator[list[tuple[str, Tensor]]]:
        """Time a stage. Reading its checksums waits for the device, so the time is the stage's own."""
        checksums: list[tuple[str, Tensor]] = []
        started = time.perf_counter()
        yield checksums
        self.networks.require_finite(checksums)
        timings[name] += time.perf_counter() - started  # type: ignore[assignment]

    def _step(self, trajectory: Trajectory, index: int, timesteps: Sequence[float], batch: range) -> Step:
        return Step(
            index,
            len(timesteps),
            timesteps[index],
            batch,
            latents=lambda: self.networks.backend.download(trajectory.latents).copy(),
            preview=lambda: [Image.fromarray(pixels) for pixels in self.decode(trajectory.denoised(index))],
        )

    def _latent_shape(self, picture: Settings) -> tuple[int, int, int]:
        latent = self.bundle.manifest.latent
        return latent.channels, picture.height // latent.scale, picture.width // latent.scale

    def _checked_latents(self, latents: ArrayLike, pictures: Sequence[Settings]) -> NDArray[np.float32]:
        expected = (len(pictures), *self._latent_shape(pictures[0]))
        try:
            array = np.asarray(latents, np.float32)
        except (TypeError, ValueError) as error:
            raise RequestError(
                f"latents is not an array of numbers ({error}); give one of shape {expected}."
            ) from error
        if array.shape != expected:
            raise RequestError(f"latents has shape {array.shape}; this number and size of pictures needs {expected}.")
        if not np.isfinite(array).all():
            raise RequestError("latents holds NaN or infinity; give finite numbers.")
        return array


def _truncations(prompts: Sequence[Encoded], batch: range) -> list[Truncation]:
    return [
        Truncation(batch[row % len(batch)], name, row >= len(batch), encoding.cut)
        for row, encoded in enumerate(prompts)
        for name, encoding in encoded.items()
        if encoding.cut
    ]
