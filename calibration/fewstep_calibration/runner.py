"""Running a bundle with some of its graphs replaced, on any back end."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from fewstep import BackendError, Pipeline, RequestError, Result, Settings, Step
from fewstep.backends import gpus, open_backend
from fewstep.bundle import Bundle
from fewstep.io.progress import progress_bar
from fewstep.manifest import Graph, Manifest
from fewstep.request.batching import BATCH_PIXELS
from fewstep.request.keywords import Options
from fewstep.request.settings import resolve
from fewstep.stages.executor import Executor
from fewstep_calibration.prompts import Split, read_prompts, split_prompts
from fewstep_calibration.steering import steering_pictures

# Statistics are saved after this many pictures at most.
MAX_BATCH = 8

Pictures = list[NDArray[np.uint8]]


@dataclass(frozen=True)
class Runner:
    bundle: Bundle
    backend: str
    device: str  # "cpu" or "cuda:N"
    low_memory: bool
    progress: bool
    loras: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict)

    def pipeline_on(self, executor: Executor, precision: str) -> Pipeline:
        pipeline = Pipeline(self.bundle, executor, precision)
        for name, location in self.loras.items():
            pipeline.loras.add(name, location)
        return pipeline

    @contextmanager
    def pipeline(self, replacements: Mapping[str, Graph], pictures: Sequence[Settings]) -> Iterator[Pipeline]:
        """Open a pipeline for these pictures. On TensorRT this builds engines, which are deleted when it closes."""
        bundle, precision = self.bundle, self.bundle.manifest.precision
        graphs = bundle.manifest.graphs | dict(replacements)
        with ExitStack() as stack:
            if (name := self._backend_name()) == "tensorrt" and self.device != "cpu":
                from fewstep_export.engines.build import with_engines

                folder, first = stack.enter_context(bundle.new_folder("engines")), pictures[0]
                size, batch = (first.width, first.height), self.batch_size(pictures)
                bundle = with_engines(
                    bundle, graphs, folder, size=size, batch=batch, device=self.device, progress=self.progress
                )
            executor = Executor(open_backend(name, self.device, bundle.files()), graphs, low_memory=self.low_memory)
            yield stack.enter_context(Pipeline(bundle, executor, precision))

    def batch_size(self, pictures: Sequence[Settings]) -> int:
        return max(1, min(len(pictures), MAX_BATCH, BATCH_PIXELS // (2 * pictures[0].width * pictures[0].height)))

    def render(self, pipeline: Pipeline, pictures: Sequence[Settings], description: str) -> Pictures:
        return [np.asarray(image) for batch in self.batches(pipeline, pictures, description) for image in batch.images]

    def batches(self, pipeline: Pipeline, pictures: Sequence[Settings], description: str) -> Iterator[Result]:
        """Make the pictures a batch at a time. The bar counts steps, so a long run shows its length at once."""
        size = self.batch_size(pictures)
        with progress_bar(description, None, show=self.progress) as bar:

            def advance(step: Step) -> None:
                bar.total = step.total * len(pictures)
                bar.update(len(step.pictures))

            for first in range(0, len(pictures), size):
                yield pipeline.render(pictures[first : first + size], callback_on_step_end=advance)

    def _backend_name(self) -> str:
        if self.backend != "auto":
            return self.backend
        try:
            with closing(open_backend("auto", self.device, self.bundle.files())) as backend:
                return backend.name
        except BackendError:
            # `auto` passes over TensorRT for want of engines, and `pipeline` builds its own.
            if self.device != "cpu" and _can_build(self.device):
                return "tensorrt"
            raise


def _can_build(device: str) -> bool:
    with suppress(ImportError, BackendError):
        from fewstep_export.engines.targets import choose_toolchain

        choose_toolchain(None, set(), gpus.device_index(device))
        return True
    return False


def prompts_for(manifest: Manifest, prompts: Sequence[str] | None) -> Split:
    """Split the user's prompts, or else the shipped ones. A model that reads no text has only seeds to vary."""
    if manifest.encoders:
        return split_prompts(read_prompts() if prompts is None else prompts)
    if prompts is not None:
        raise RequestError("prompts is given, and this model reads no text. Leave it out.", param="prompts")
    return Split([""], [""])


def pictures_of(
    manifest: Manifest, prompts: Sequence[str], count: int, settings: Options, seed: int, *, held_out: bool = False
) -> list[Settings]:
    """Return the settings of `count` pictures that take the prompts in turn, each with its own seed."""
    turns = [steering_pictures(manifest, settings, turn, held_out=held_out) for turn in range(count)]
    pictures = {name: [each[name] for each in turns] for name in turns[0]}
    return resolve(manifest, list(islice(cycle(prompts), count)), {**settings, **pictures, "seed": seed})


def require_only(names: Collection[str], settings: Options, reason: str) -> None:
    if others := sorted(name for name, value in settings.items() if value is not None and name not in names):
        raise RequestError(f"settings has {', '.join(others)}, which {reason}. Leave that out.")
