"""The queue, and the loop that takes batches from it to the device."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

from fewstep.errors import Cancelled, DeviceError
from fewstep.pipeline import Pipeline
from fewstep.request.settings import Settings
from fewstep.result import Step, Truncation
from fewstep.server.errors import ApiError, explain
from fewstep.server.metrics import Metrics


class Rendered(NamedTuple):
    """One of a job's pictures, finished or as a preview."""

    picture: int  # its place in the job
    image: Image.Image
    preview: int | None = None  # which preview it is; None for the finished picture
    truncated: Sequence[Truncation] = ()


@dataclass(eq=False)
class Job:
    """A checked request. `deliver` runs on the device's thread, so it must be quick."""

    pictures: Sequence[Settings]
    key: Hashable
    batch_size: int
    previews: int
    deliver: Callable[[Rendered | ApiError], None]
    dropped: bool = False
    arrived: float = field(default_factory=time.monotonic)
    waited: float | None = None


@dataclass(eq=False)
class _Row:
    job: Job
    picture: int
    previews_sent: int = 0
    previewed_at: int = 0

    def wants_preview(self, step: Step) -> bool:
        """Previews divide the evaluations evenly. A batch that is run again does not repeat them."""
        done, parts = step.index + 1, self.job.previews + 1
        due = done * parts // step.total > self.previewed_at * parts // step.total
        return due and done < step.total and not self.job.dropped


class _Previews:
    """A batch's previews. Each is fetched a step late, when a GPU has other work queued, unless `at_once`."""

    def __init__(self, rows: Sequence[_Row], *, at_once: bool) -> None:
        self._rows, self._at_once = rows, at_once
        self._queued: tuple[Step, Callable[[], list[Image.Image]]] | None = None

    def after(self, step: Step) -> None:
        self._deliver()
        if any(row.wants_preview(step) for row in self._rows):
            self._queued = step, step.queue_preview()
        if self._at_once:
            self._deliver()

    def _deliver(self) -> None:
        if self._queued:
            (step, fetch), self._queued = self._queued, None
            for row, image in zip(self._rows, fetch(), strict=True):
                if row.wants_preview(step):
                    row.job.deliver(Rendered(row.picture, image, row.previews_sent))
                    row.previews_sent, row.previewed_at = row.previews_sent + 1, step.index + 1


class Batcher:
    """The oldest picture always goes next, with any that can share its batch, so none starves."""

    def __init__(self, wait: float, metrics: Metrics) -> None:
        self._wait, self._metrics = wait, metrics
        self._changed = threading.Condition()
        self._waiting: list[_Row] = []
        self._running: list[_Row] = []
        self._closed = False
        self.failure: ApiError | None = None
        self.last_batch_seconds = 0.0
        metrics.running.set_function(lambda: len(_jobs(self._running)))
        metrics.waiting.set_function(lambda: len(_jobs(self._waiting).keys() - _jobs(self._running)))

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self._waiting += [_Row(job, picture) for job in jobs for picture in range(len(job.pictures))]
            self._changed.notify()

    def drop(self, job: Job) -> None:
        """Forget what is left of a job. Its batch stops after the current step, unless another job needs it."""
        with self._changed:
            job.dropped = True
            self._waiting = [row for row in self._waiting if row.job is not job]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self, pipeline: Pipeline) -> None:
        """Render batches until closed."""
        while self._take_batch():
            started = time.monotonic()
            for job in _jobs(self._running):
                if job.waited is None:
                    job.waited = started - job.arrived
                    self._metrics.queue_seconds.observe(job.waited)
            self._render_or_split(pipeline, self._running)
            self._running, self.last_batch_seconds = [], time.monotonic() - started

    def _take_batch(self) -> bool:
        with self._changed:
            while not self._closed:
                if not self._waiting:
                    self._changed.wait()
                    continue
                first = self._waiting[0].job
                rows = [row for row in self._waiting if row.job.key == first.key][: first.batch_size]
                patience = first.arrived + self._wait - time.monotonic()
                if len(rows) == first.batch_size or patience <= 0:
                    self._running, self._waiting = rows, [row for row in self._waiting if row not in rows]
                    return True
                self._changed.wait(patience)
            return False

    def _render_or_split(self, pipeline: Pipeline, rows: Sequence[_Row]) -> None:
        if not (rows := [row for row in rows if not row.job.dropped]):
            return
        failure = self.failure or self._render(pipeline, rows)
        if failure is None:
            return
        # An error does not say whose picture caused it, so each job gets a batch of its own.
        jobs = _jobs(rows)
        for job in jobs:
            if len(jobs) > 1:
                self._render_or_split(pipeline, [row for row in rows if row.job is job])
            else:
                self.drop(job)
                job.deliver(failure.copy())

    def _render(self, pipeline: Pipeline, rows: Sequence[_Row]) -> ApiError | None:
        """Return a failure rather than raise it, since a traceback would keep the batch's device memory."""
        pictures = [row.job.pictures[row.picture] for row in rows]
        previews = _Previews(rows, at_once=pipeline.executor.backend.device == "cpu")

        def after(step: Step) -> None:
            if self._closed or all(row.job.dropped for row in rows):
                step.cancel()
            previews.after(step)

        try:
            result = pipeline.render(pictures, callback_on_step_end=after)
        except Cancelled:
            return None
        except Exception as error:
            failure = explain(error, from_device=True)
            if isinstance(error, DeviceError):
                self.failure = failure
            return failure
        for at, (row, image) in enumerate(zip(rows, result.images, strict=True)):
            if not row.job.dropped:
                truncated = [each for each in result.truncated if each.picture == at]
                row.job.deliver(Rendered(row.picture, image, None, truncated))
        self._metrics.batch_pictures.observe(len(rows))
        for stage, seconds in result.timings.items():
            if stage != "total":
                self._metrics.stage(stage).observe(seconds)
        return None


def _jobs(rows: Sequence[_Row]) -> dict[Job, None]:
    return dict.fromkeys(row.job for row in rows)
