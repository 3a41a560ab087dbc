"""Waiting for a lane's next frame, at either end."""

import os
import re
import select
import socket
import sys
from time import perf_counter

SMALL_BYTES = 64 << 10  # with larger payloads, the core is better left to the other side
_SPIN_SECONDS = 200e-6
# Older kernels may never wake a reader who asks for more than they will buffer.
_RELEASE = [int(number) for number in re.findall(r"\d+", os.uname().release)]
_HAS_LOW_WATER_MARK = sys.platform == "linux" and _RELEASE >= [5, 12]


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


def wake_for(connection: socket.socket, size: int) -> None:
    """Let a TCP socket count as readable only with `size` bytes in it, or with all that it can get.

    Otherwise its reader would wake for every packet. Call it with 1 to undo it.
    """
    if _HAS_LOW_WATER_MARK:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
