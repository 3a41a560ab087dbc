"""Waiting for a lane's next frame, at either end."""

import os
import select
from time import perf_counter

SMALL_BYTES = 64 << 10  # with larger payloads, the core is better left to the other side
_SPIN_SECONDS = 200e-6


class Waiter:
    """Waking a sleeping core can take longer than a whole small step. So while waits have been
    brief, it polls for a moment before it sleeps."""

    def __init__(self) -> None:
        self._was_brief = False

    def wait(self, poller: "select.poll", seconds: float | None) -> list[tuple[int, int]]:
        started = perf_counter()
        while self._was_brief and perf_counter() - started < _SPIN_SECONDS:
            if events := poller.poll(0):
                return events
            os.sched_yield()
        events = poller.poll(None if seconds is None else seconds * 1000)
        self._was_brief = perf_counter() - started < 2 * _SPIN_SECONDS
        return events
