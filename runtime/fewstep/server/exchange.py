"""One request for pictures over HTTP, from its first byte to its line in the log."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fewstep.request.settings import Settings
from fewstep.server import responses
from fewstep.server.batcher import Job
from fewstep.server.bodies import CLIENT_SECONDS
from fewstep.server.errors import ApiError, explain, queue_full, unavailable
from fewstep.server.logs import log, new_request_id
from fewstep.server.request import ImageRequest
from fewstep.server.service import Picture, Service
from fewstep.server.uploads import Files

Reader = Callable[[Request, ExitStack], Awaitable[tuple[ImageRequest, Files]]]

# The web server buffers all that it is given, so an answer goes to it in pieces, as fast as the client takes them.
_PIECE_BYTES = 256 << 10
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # or nginx holds the previews back
}


class Exchange(Response):
    """A response that does the work while it is being sent, so that it can stop when the client leaves.

    `held` has the exchanges that have a place in the queue. `kind` begins the names of streamed events.
    """

    def __init__(self, service: Service, held: set["Exchange"], kind: str, read: Reader) -> None:
        super().__init__()
        self._service, self._held, self._kind, self._read = service, held, kind, read
        self._id, self._started = new_request_id(), time.monotonic()
        self._job: Job | None = None
        self._begun = False
        self._cleanup = ExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, outcome, code = send, "cancelled", None
        response: Response | bytes
        try:
            self._take_a_place()
            request, files = await self._read(Request(scope, receive), self._cleanup)
            response = await _unless_disconnected(receive, self._answer(request, files))
            outcome = "ok"
        except ClientDisconnect:
            return
        except Exception as error:
            failure = explain(error)
            outcome, code = _outcome(failure), failure.code
            response = responses.error_event(failure) if self._begun else responses.error_response(failure)
        finally:
            self._finish(outcome, code)
        if isinstance(response, bytes):
            await send({"type": "http.response.body", "body": response})
        else:
            response.headers["x-request-id"] = self._id
            await response(scope, receive, send)

    def _take_a_place(self) -> None:
        if len(self._held) >= self._service.config.max_queue:
            raise queue_full(len(self._held), self._service.batcher.last_batch_seconds)
        self._held.add(self)
        self._cleanup.callback(self._held.discard, self)

    async def _answer(self, request: ImageRequest, files: Files) -> bytes:
        """Send the answer but for its end, which is returned: the log has its line before the client is done."""
        service, loop, pictures = self._service, asyncio.get_running_loop(), asyncio.Queue[Future[Picture]]()
        await self._wait_for_the_model()
        decoded = await self._decode(request, files) if files else None

        def make_job() -> Job:
            settings = decoded or service.settings(request, files)
            return service.job(request, settings, lambda made: loop.call_soon_threadsafe(pictures.put_nowait, made))

        self._job = await asyncio.to_thread(make_job)
        service.batcher.submit(self._job)
        finished: list[Picture] = []
        while len(finished) < request.n:
            picture = await asyncio.wrap_future(await pictures.get())
            if picture.preview is None:
                finished.append(picture)
            if request.stream:
                # A stream begins with its first picture. Until then an error has a status, which clients can retry.
                if not self._begun:
                    await self._begin(_STREAM_HEADERS)
                await self._write(_pieces(responses.picture_event(self._kind, request, service.name, picture)))
        if request.stream:
            return b""
        pieces = _pieces(responses.images_body(request, service.name, finished))
        await self._begin({"content-type": "application/json", "content-length": str(sum(map(len, pieces)))})
        await self._write(pieces[:-1])
        return pieces[-1]

    async def _wait_for_the_model(self) -> None:
        if not self._service.ready:
            try:
                await asyncio.shield(asyncio.wrap_future(self._service.pipeline))
            except Exception:  # the server ends, and gives its operator the cause
                raise unavailable("This server could not load its model.") from None

    async def _decode(self, request: ImageRequest, files: Files) -> list[Settings]:
        service = self._service
        with service.metrics.undecoded.track_inprogress():
            pixels = await service.lanes.small.run(lambda: service.check_headers(request, files))
            lane = service.lanes.for_pixels(pixels)
            await lane.slots.acquire()
            self._cleanup.callback(lane.slots.release)
            return await lane.run(lambda: service.settings(request, files))

    async def _begin(self, headers: dict[str, str]) -> None:
        self._begun, raw = True, Headers(headers | {"x-request-id": self._id}).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, pieces: list[bytes]) -> None:
        try:
            for piece in pieces:
                async with asyncio.timeout(CLIENT_SECONDS):
                    await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        except OSError:  # which includes the timeout
            raise ClientDisconnect from None

    def _finish(self, outcome: str, code: str | None) -> None:
        seconds, metrics, about = time.monotonic() - self._started, self._service.metrics, dict[str, object]()
        self._cleanup.close()
        if job := self._job:
            self._service.batcher.drop(job)
            first, waited = job.pictures[0], None if job.waited is None else round(job.waited, 4)
            about = {"n": len(job.pictures), "width": first.width, "height": first.height}
            about |= {"steps": first.num_inference_steps, "queue_seconds": waited}
        metrics.outcomes[outcome].inc()
        if outcome == "ok":
            metrics.request_seconds.observe(seconds)
        log("request", id=self._id, kind=self._kind, outcome=outcome, code=code, seconds=round(seconds, 4), **about)


def _pieces(data: bytes) -> list[bytes]:
    return [data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]


def _outcome(failure: ApiError) -> str:
    named = {"queue_full": "overloaded", "moderation_blocked": "rejected"}
    return named.get(failure.code, "failed" if failure.status >= 500 else "invalid")


async def _unless_disconnected(receive: Receive, answer: Awaitable[bytes]) -> bytes:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    work, gone = asyncio.ensure_future(answer), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        if gone.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        gone.cancel()
