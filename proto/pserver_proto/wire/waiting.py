"""Waiting for a lane's next frame, at either end."""

import os
import re
import select
import socket
import sys
from contextlib import suppress
from time import perf_counter

_SPIN_SECONDS = 1e-3
# A Waiter polls while its credit is not negative. Each poll that succeeds in time earns 1.
_MOST_CREDIT = 100.0
_AMPLE_CREDIT = 90.0
_COST_OF_FAILING = 3.0
_EARNED_BY_SLEEPING = 0.04  # so that polling is tried again now and then
# Older kernels may never wake a reader who asks for more than they will buffer.
_RELEASE = [int(number) for number in re.findall(r"\d+", os.uname().release)]
_HAS_LOW_WATER_MARK = sys.platform == "linux" and _RELEASE >= [5, 12]
_CAN_YIELD = hasattr(os, "sched_yield")


class Waiter:
    """Polls for a moment before it sleeps, since waking a core can take longer than a small step.

    It stops polling while that mostly fails: when waits are long, or when the core is busy.

    With `owns_thread`, the calling thread runs as SCHED_BATCH while polling nearly always succeeds.
    Cores are then free, so a woken thread need not preempt its waker, which still holds the GIL.
    On a busy core, SCHED_BATCH would cost the thread a whole time slice.
    """

    def __init__(self, *, owns_thread: bool = False) -> None:
        self._schedules = owns_thread and _has_default_policy()
        self._credit, self._polls, self._defers = 0.0, False, False
        self._earn(_MOST_CREDIT)

    def _earn(self, credit: float) -> None:
        self._credit = min(self._credit + credit, _MOST_CREDIT)
        self._polls = self._credit >= 0 and _CAN_YIELD
        if self._schedules and self._defers != (self._credit >= _AMPLE_CREDIT):
            self._defers = not self._defers
            policy = os.SCHED_BATCH if self._defers else os.SCHED_OTHER
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, policy, os.sched_param(0))

    def wait(self, poller: "select.poll", seconds: float | None) -> list[tuple[int, int]]:
        if not self._polls:
            self._earn(_EARNED_BY_SLEEPING)
        elif events := poller.poll(0):
            return events
        else:
            started, spent = perf_counter(), 0.0
            while not events and spent < _SPIN_SECONDS:
                os.sched_yield()
                events, spent = poller.poll(0), perf_counter() - started
            self._earn(1 if spent < _SPIN_SECONDS else -_COST_OF_FAILING)
            if events:
                return events
        return poller.poll(None if seconds is None else seconds * 1000)


def _has_default_policy() -> bool:
    """Whether this thread runs as SCHED_OTHER, on a system that also has SCHED_BATCH."""
    if not all(hasattr(os, n) for n in ("SCHED_BATCH", "sched_getscheduler", "sched_setscheduler")):
        return False
    with suppress(OSError):  # a sandbox may forbid it
        return os.sched_getscheduler(0) == os.SCHED_OTHER
    return False


def wake_for(connection: socket.socket, size: int) -> None:
    """Let a TCP socket count as readable only with `size` bytes in it, or with all that it can get.

    Otherwise its reader would wake for every packet. Call it with 1 to undo it.
    """
    if _HAS_LOW_WATER_MARK:
        size = max(1, size - getattr(connection, "read_ahead", 0))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
