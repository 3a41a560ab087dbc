"""A daemon's threads: noticing the death of any, gRPC's own too, and not waiting for a slow one."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

from pserver_proto.errors import PServerError

log = logging.getLogger(__name__)

T = TypeVar("T")


class ThreadWatch:
    """No thread may end with an error: one that can recover from it must catch it.

    After such a death, or an unexpected error in the block, leaving the block ends the process
    with status 1. Python's own exit would wait for gRPC's handlers, which may then never end.
    """

    death: BaseException | None = None

    def __enter__(self) -> Self:
        threading.excepthook = lambda report: self._note(report.exc_value)
        return self

    def _note(self, error: BaseException | None) -> None:
        self.death = error
        log.error("a thread has died, so the daemon stops", exc_info=error)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PServerError | OSError):
            self._note(error)
        if self.death:
            os._exit(1)


def call_within(seconds: float, function: Callable[[], T], otherwise: T) -> T:
    """For a look at a disk or a store. `otherwise` if that fails or takes longer."""
    results = [otherwise]

    def call() -> None:
        with suppress(OSError):
            results.append(function())

    (thread := threading.Thread(target=call, daemon=True)).start()
    thread.join(seconds)
    return results[-1]
