"""How long a call may wait, retrying until then, and logging whom a long wait is for."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from pserver_proto.errors import DeadlineError, StateError, UnavailableError

log = logging.getLogger("trainer_client")

_NOTICE_SECONDS = 10.0
_OUTAGE_NOTICE_SECONDS = 5.0  # shorter, since one attempt may take as long again

T = TypeVar("T")


class Deadline:
    """Setting `closed`, as Client.close does, ends the wait from another thread."""

    def __init__(self, seconds: float, closed: threading.Event | None = None) -> None:
        self.seconds, self._closed = seconds, closed or threading.Event()
        self._noticed = False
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

    def check(self, cause: Callable[[], str]) -> None:
        """Call it about every second of a wait. It logs the cause of a long wait once, and raises
        DeadlineError when the time is up."""
        if not self.remaining():
            raise DeadlineError(f"gave up after {self.seconds:g} s: {cause()}")
        if not self._noticed and self.elapsed() >= _NOTICE_SECONDS:
            self._noticed = True
            log.warning("waiting up to %g s, because %s", self.seconds, cause())


@contextmanager
def logging_long_wait(logger: logging.Logger, awaited: str) -> Iterator[None]:
    """For a wait that blocks, and so cannot call `Deadline.check`. It starts a thread."""
    ended = threading.Event()

    def watch() -> None:
        if not ended.wait(_NOTICE_SECONDS):
            logger.warning("still waiting for %s", awaited)

    with suppress(RuntimeError):  # no thread can be started, and the wait needs none
        threading.Thread(target=watch, name="pserver-wait", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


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
            if not noticed and deadline.elapsed() > _OUTAGE_NOTICE_SECONDS:
                noticed = True
                log.warning("waiting up to %g s, because %s", deadline.seconds, error)
