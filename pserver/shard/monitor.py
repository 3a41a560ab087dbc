"""A lock whose holders can wait for a condition."""

import threading
import time
from collections.abc import Callable

from pserver_proto.errors import UnavailableError


class Monitor:
    """Unlike threading.Condition it wakes only waiters whose condition holds, so that the cost of
    a push does not grow with the number of trainers that wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._waiters: dict[threading.Lock, Callable[[], object]] = {}
        self._closed = False

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Whether the condition came to hold in time. The caller holds the lock."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            if self._closed:
                raise UnavailableError("the shard is shutting down")
            remaining = -1 if deadline is None else max(0, deadline - time.monotonic())
            if remaining == 0:
                return False
            alarm = threading.Lock()
            alarm.acquire()
            self._waiters[alarm] = condition
            self.lock.release()
            try:
                alarm.acquire(timeout=remaining)
            finally:
                self.lock.acquire()
                self._waiters.pop(alarm, None)
        return True

    def wake(self) -> None:
        """Call it, holding the lock, after any change that a waiter may care about."""
        if self._waiters:
            for alarm, condition in list(self._waiters.items()):
                if self._closed or condition():
                    del self._waiters[alarm]
                    alarm.release()

    def close(self) -> None:
        """Make all waits fail, now and later."""
        with self.lock:
            self._closed = True
            self.wake()
