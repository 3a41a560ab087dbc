"""An exchange that starts in a thread of its own, while its calls are still being added."""

import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from pserver_proto.lanes.payload import Call
from pserver_proto.net.deadline import Deadline
from trainer_client.transport.exchange import ShardExchange
from trainer_client.transport.link import RETRY_SECONDS


class BackgroundExchange:
    """It owns the parts' lanes until `stop` or `cancel`, and waits without a deadline. Only one
    thread at a time may call its methods."""

    def __init__(self, parts: Sequence[ShardExchange], deadline: Callable[[], Deadline]) -> None:
        self.parts = parts
        self.cancelled: str | None = None  # why
        self.failure: Exception | None = None  # for whoever goes on with the parts to raise
        self._deadline, self._is_stopped = deadline, False
        self._alarm, self._signal = socket.socketpair()
        self._signal.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="pserver-overlap", daemon=True)
        self._thread.start()

    def add(self, shard: int, call: Call) -> None:
        self.parts[shard].add(call)
        self._wake()

    def _wake(self) -> None:
        if self._thread.is_alive():
            with suppress(BlockingIOError):  # it has many signals still to read
                self._signal.send(b"\1")

    def stop(self) -> None:
        """Leave the parts as they are, for `exchange` to finish."""
        if not self._is_stopped:
            self._is_stopped = True
            self._wake()
        self._thread.join()
        self._alarm.close()
        self._signal.close()

    def cancel(self, reason: str) -> None:
        if self.cancelled is None:
            self.stop()
            self.cancelled = reason
            for part in self.parts:
                part.abandon()

    def _run(self) -> None:
        ready: dict[int, int] = {}
        try:
            while not self._is_stopped:
                poller, deadline, timeout = select.poll(), self._deadline(), None
                poller.register(self._alarm, select.POLLIN)
                for part in self.parts:
                    if awaited := part.advance(deadline, ready.get(part.descriptor, 0)):
                        poller.register(part.descriptor, awaited)
                    else:
                        timeout = RETRY_SECONDS * 1000
                ready = dict(poller.poll(timeout))
                if self._alarm.fileno() in ready:
                    self._alarm.recv(1 << 12)
        except Exception as error:
            self.failure = error
