"""The time and the bytes that a shard's lanes spend on receiving and sending."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple


class Totals(NamedTuple):
    receiving_seconds: float = 0.0
    sending_seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0


class Meter:
    """One lane's count. Only its thread writes it, so a frame takes no lock.

    The wait for the first frame of a push or pull is the trainer's own time, and is left out.
    """

    __slots__ = ("_mark", "_received", "_receiving", "_sending", "_sent")

    def __init__(self) -> None:
        self._receiving = self._sending = 0.0
        self._received = self._sent = 0
        self._mark = 0.0  # when the present phase began; 0 while the lane is idle

    def begin(self) -> None:
        """A frame has started to arrive."""
        self._mark = self._mark or perf_counter()

    def received(self, size: int) -> None:
        self._received += size
        if self._mark:
            self._receiving += perf_counter() - self._mark

    def answered(self) -> None:
        self._mark = perf_counter()

    def sent(self, size: int, reply: bytes) -> None:
        """A reply's message is empty as long as the push or pull goes on."""
        now = perf_counter()
        self._sent += size
        self._sending += now - self._mark
        self._mark = 0.0 if reply else now

    def added_to(self, totals: Totals) -> Totals:
        return Totals(
            totals.receiving_seconds + self._receiving,
            totals.sending_seconds + self._sending,
            totals.received_bytes + self._received,
            totals.sent_bytes + self._sent,
        )


class Traffic:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Meter] = set()
        self._closed = Totals()

    @contextmanager
    def counting(self, meter: Meter) -> Iterator[None]:
        with self._lock:
            self._open.add(meter)
        try:
            yield
        finally:
            with self._lock:
                self._open.remove(meter)
                self._closed = meter.added_to(self._closed)

    def totals(self) -> Totals:
        with self._lock:
            totals = self._closed
            for meter in self._open:
                totals = meter.added_to(totals)
        return totals
