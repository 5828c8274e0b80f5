"""Taking turns on the device."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    """A reentrant lock that any thread may release, since one thread may begin a run and another finish it.

    Threads get it in the order that they asked. Otherwise a long request would take it back after each of its batches.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner = self._depth = 0
        self._waiting = deque[int]()

    @contextmanager
    def held(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            if not (self._depth and self._owner == thread):
                self._wait_for_turn(thread)
            self._owner, self._depth = thread, self._depth + 1
        try:
            yield
        finally:
            with self._changed:
                self._depth -= 1
                self._changed.notify_all()

    def _wait_for_turn(self, thread: int) -> None:
        self._waiting.append(thread)
        try:
            self._changed.wait_for(lambda: not self._depth and self._waiting[0] == thread)
        finally:  # Ctrl-C may end the wait, and the next thread is then first
            self._waiting.remove(thread)
            self._changed.notify_all()
