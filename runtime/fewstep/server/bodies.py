"""Reading a request from HTTP, within limits."""

import asyncio

from starlette.requests import Request
from starlette.types import Message

from fewstep.server.errors import ApiError
from fewstep.server.request import ImageRequest

MAX_JSON_BYTES = 1 << 20
# A client that stalls for longer would keep a place in the queue from others.
CLIENT_SECONDS = 60


async def read_generation(http: Request) -> ImageRequest:
    return ImageRequest.from_json(await _limited(http, MAX_JSON_BYTES).body())


def _limited(http: Request, limit: int) -> Request:
    """Starlette has such a limit, but its answer is plain text and gives no figure."""
    too_large = f"The body is over {limit:,} bytes, the most that this endpoint takes."
    if int(http.headers.get("content-length", 0)) > limit:
        raise ApiError(413, "too_large", too_large)
    deadline, received = asyncio.get_running_loop().time() + CLIENT_SECONDS, 0

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await http.receive()
        except TimeoutError:
            raise ApiError(408, "timeout", f"The body did not arrive within {CLIENT_SECONDS} seconds.") from None
        received += len(message.get("body", b""))
        if received > limit:
            raise ApiError(413, "too_large", too_large)
        return message

    return Request(http.scope, receive)
