"""How long a call may wait, and retrying until then."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from pserver_proto.errors import DeadlineError, StateError, UnavailableError

log = logging.getLogger("trainer_client")

_NOTICE_SECONDS = 5.0

T = TypeVar("T")


class Deadline:
    """Setting `closed`, as Client.close does, ends the wait from another thread."""

    def __init__(self, seconds: float, closed: threading.Event | None = None) -> None:
        self.seconds, self._closed = seconds, closed or threading.Event()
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


def persist(attempt: Callable[[], T], deadline: Deadline, pause: float) -> T:
    """Try until something other than UnavailableError comes of it. A long wait is logged once."""
    noticed = False
    while True:
        try:
            return attempt()
        except UnavailableError as error:
            deadline.sleep(pause)
            if not deadline.remaining():
                raise DeadlineError(f"gave up after {deadline.seconds:g} s: {error}") from None
            if not noticed and deadline.elapsed() > _NOTICE_SECONDS:
                noticed = True
                log.warning("waiting up to %g s, because %s", deadline.seconds, error)
