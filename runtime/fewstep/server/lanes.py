"""Where requests with pictures take turns to be decoded. A 75 KB file can be 64 MB of pixels, and a second's work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fewstep.server.errors import ApiError, explain

# Up to 1448 x 1448, which covers the sizes that models are trained on.
SMALL_PIXELS = 2 << 20
# Enough for the largest batch.
SLOTS = 16


class Lane:
    """A thread that decodes one edit at a time. An edit holds one of `slots` for as long as it holds its pixels."""

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(SLOTS)
        self._thread = ThreadPoolExecutor(1, "fewstep-uploads")

    async def run[T](self, work: Callable[[], T]) -> T:
        def attempt() -> T | ApiError:
            try:
                return work()
            except Exception as error:  # its traceback would keep the pixels until the next garbage collection
                return explain(error).copy()

        outcome = await asyncio.get_running_loop().run_in_executor(self._thread, attempt)
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome


class Lanes:
    """Two lanes, so that a small edit never waits for large ones. Requests without pictures use neither."""

    def __init__(self) -> None:
        self.small, self._large = Lane(), Lane()

    def for_pixels(self, pixels: int) -> Lane:
        return self.small if pixels <= SMALL_PIXELS else self._large
