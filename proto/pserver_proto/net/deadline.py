"""How long a call may wait."""

import threading
import time

from pserver_proto.errors import StateError


class Deadline:
    """`closed` is the client's: closing it from another thread ends every wait."""

    def __init__(self, seconds: float, closed: threading.Event) -> None:
        self.seconds, self._closed = seconds, closed
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self.seconds

    def remaining(self, at_most: float = float("inf")) -> float:
        if self._closed.is_set():
            raise StateError("the client is closed")
        return max(0.0, min(at_most, self._end - time.monotonic()))

    def elapsed(self) -> float:
        return time.monotonic() - self._end + self.seconds

    def sleep(self, seconds: float) -> None:
        self._closed.wait(self.remaining(seconds))
