"""The time and the bytes that a shard's lanes spend on receiving and sending."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Meter:
    """One lane's counts. Only the lane's thread writes them, so a frame takes no lock.

    The wait for the first frame of a push or pull is the trainer's own time, and is left out.
    """

    __slots__ = ("_mark", "received_bytes", "receiving_seconds", "sending_seconds", "sent_bytes")

    def __init__(self) -> None:
        self.receiving_seconds = self.sending_seconds = 0.0
        self.received_bytes = self.sent_bytes = 0
        self._mark = 0.0  # when the present phase began; 0 while the lane is idle

    def begin(self) -> None:
        """A frame has started to arrive."""
        self._mark = self._mark or perf_counter()

    def received(self, size: int) -> None:
        self.received_bytes += size
        if self._mark:
            self.receiving_seconds += perf_counter() - self._mark

    def answered(self, size: int) -> None:
        """Count a reply before it leaves, so that a client that has it finds it in the status."""
        self.sent_bytes += size
        self._mark = perf_counter()

    def sent(self, reply: bytes) -> None:
        """A `reply` that is not empty ends the push or pull, so the lane becomes idle."""
        now = perf_counter()
        self.sending_seconds += now - self._mark
        self._mark = 0.0 if reply else now

    def add(self, other: "Meter") -> None:
        self.receiving_seconds += other.receiving_seconds
        self.sending_seconds += other.sending_seconds
        self.received_bytes += other.received_bytes
        self.sent_bytes += other.sent_bytes


class Traffic:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Meter] = set()
        self._closed = Meter()  # the sum of the lanes that have closed

    @contextmanager
    def counting(self, meter: Meter) -> Iterator[None]:
        with self._lock:
            self._open.add(meter)
        try:
            yield
        finally:
            with self._lock:
                self._open.remove(meter)
                self._closed.add(meter)

    def totals(self) -> Meter:
        totals = Meter()
        with self._lock:
            for meter in (self._closed, *self._open):
                totals.add(meter)
        return totals
