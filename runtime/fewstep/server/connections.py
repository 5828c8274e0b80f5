"""Limits on connections that have no request under way. uvicorn keeps these forever once a byte has arrived."""

import asyncio
import sys
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_IDLE_CONNECTIONS = 4096
MAX_HEADER_BYTES = 64 << 10


def limited_protocol() -> type[asyncio.Protocol]:
    """Return uvicorn's HTTP protocol, with a deadline for headers and a cap on the connections that wait for them."""
    max_idle = _idle_limit()
    idle: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # oldest first, each with its deadline

    def forget(transport: asyncio.Transport) -> None:
        if deadline := idle.pop(transport, None):
            deadline.cancel()

    class LimitedProtocol(HttpToolsProtocol):
        _header_bytes = 0  # since the parser last passed anything on, so trailers count too

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._wait_for_request()

        def data_received(self, data: bytes | memoryview) -> None:
            self._header_bytes += len(data)
            super().data_received(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes. Send shorter ones.")

        def on_body(self, body: bytes) -> None:
            self._header_bytes = 0
            super().on_body(body)

        def on_headers_complete(self) -> None:
            self._header_bytes = 0
            forget(self.transport)
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():  # or a pipelined request follows
                self._wait_for_request()

        def connection_lost(self, exc: Exception | None) -> None:
            forget(self.transport)
            super().connection_lost(exc)

        def _wait_for_request(self) -> None:
            idle[self.transport] = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
            # Dropping the oldest, and not refusing the newest, always lets a probe in.
            if len(idle) > max_idle:
                forget(oldest := next(iter(idle)))
                oldest.close()

    return LimitedProtocol


def _idle_limit() -> int:
    """Raise the limit on open files as far as it goes, and leave most of them to requests, uploads and the model."""
    if sys.platform == "win32":
        return MAX_IDLE_CONNECTIONS
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_IDLE_CONNECTIONS if soft == resource.RLIM_INFINITY else min(soft // 4, MAX_IDLE_CONNECTIONS)
