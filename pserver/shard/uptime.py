"""The clock by which rows expire."""

import time

_LONGEST_GAP = 0.5  # a longer one between ticks means that the daemon was frozen


class Uptime:
    """Seconds in which this daemon has run. Call `tick` several times a second, from one thread."""

    def __init__(self) -> None:
        self._latest = 0.0, time.monotonic()  # the uptime at the latest tick, and its time

    def __call__(self) -> float:
        return self._at(time.monotonic())

    def tick(self) -> None:
        now = time.monotonic()
        self._latest = self._at(now), now

    def _at(self, now: float) -> float:
        uptime, ticked = self._latest
        return uptime + min(now - ticked, _LONGEST_GAP)
