"""Runs a list of calls on every shard at once, from one thread, through any broken lanes."""

import select
import time
from collections.abc import Callable, Sequence

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import UnavailableError, from_wire
from pserver_proto.waiting import SMALL_BYTES
from trainer_client.deadline import Deadline
from trainer_client.lanes import Lane
from trainer_client.link import RETRY_SECONDS, Link
from trainer_client.payload import Call

_LAST = pb.Request(last=True).SerializeToString()  # serialised messages merge when joined
_IDLE_SECONDS = 0.1


class Strand:
    """One shard's part of an exchange. It advances on its own, whatever the others do.

    `header` gives the bytes that open it on each new lane, and may raise. `on_done` gets the last
    reply as soon as it is there.
    """

    def __init__(
        self,
        link: Link,
        calls: Sequence[Call],
        header: Callable[[], bytes] = bytes,
        on_done: Callable[[pb.Reply], None] | None = None,
    ) -> None:
        self.link = link
        self.reply: pb.Reply | None = None
        self.answered = 0
        self._calls = calls or [Call(b"")]
        _, sent, received = self._calls[0]
        self.is_small = len(self._calls) == 1 and max(sent.size, received.size) <= SMALL_BYTES
        self._header, self._on_done = header, on_done
        self._lane: Lane | None = None
        self._boot = link.lane_boot
        self._sent = 0
        self._opening = b""
        self._retry_at = 0.0

    def advance(self, deadline: Deadline, readable: bool) -> tuple[int, int] | None:
        """Do what can be done now. Returns the descriptor and events to wait for, if any."""
        try:
            lane = self._lane or self._attach(deadline)
            if lane is None:
                return None
            if readable and self._receive(lane):
                deadline.restart()  # a large transfer may take longer than any one wait
            flushed = self._send(lane)
        except (OSError, UnavailableError) as error:
            if isinstance(error, TimeoutError) and error.errno is None:
                raise  # not the socket's: a signal handler has raised it
            self.abandon()
            return None
        return lane.socket.fileno(), select.POLLIN | (0 if flushed else select.POLLOUT)

    def abandon(self) -> None:
        self.link.close_lane()
        self._lane, self._retry_at = None, time.monotonic() + RETRY_SECONDS

    def _attach(self, deadline: Deadline) -> Lane | None:
        if self._retry_at and time.monotonic() < self._retry_at:
            return None
        self._opening = self._header()
        self._lane = self.link.lane or self.link.open_lane(deadline)
        if self._boot != self.link.lane_boot:  # a restarted shard has none of what it had taken
            self._boot, self.answered = self.link.lane_boot, 0
        self._sent = self.answered
        return self._lane

    def _send(self, lane: Lane) -> bool:
        lane.flush()
        calls = self._calls
        while self._sent < len(calls) and lane.has_room():
            message, payload, _ = calls[self._sent]
            self._sent += 1
            ending = _LAST if self._sent == len(calls) else b""
            lane.send(self._opening + message + ending, payload)
            self._opening = b""
        return lane.is_flushed()

    def _receive(self, lane: Lane) -> bool:
        message = lane.receive(self._calls[self.answered].received)
        if message is None:
            return False
        is_last = self.answered + 1 == len(self._calls)
        if message or is_last:
            reply = pb.Reply.FromString(message)
            if reply.HasField("error"):
                error = from_wire(reply.error.code, reply.error.message)
                error.add_note(f"from {self.link}")
                raise error
            if is_last:
                self.reply = reply
                if self._on_done:
                    self._on_done(reply)
        self.answered += 1
        return True


def exchange(strands: Sequence[Strand], deadline: Deadline) -> int:
    """Returns the lowest version that the shards report."""
    pending = list(strands)
    waits: dict[Strand, tuple[int, int] | None] = {}
    ready: dict[int, int] = {}
    waiter = strands[0].link.waiter if all(strand.is_small for strand in strands) else None
    try:
        while True:
            poller = select.poll()
            for strand in pending:
                wait = waits.get(strand)
                if wait is None or wait[0] in ready:
                    readable = wait is not None and ready[wait[0]] != select.POLLOUT
                    wait = waits[strand] = strand.advance(deadline, readable)
                if wait and strand.reply is None:
                    poller.register(*wait)
            pending = [strand for strand in pending if strand.reply is None]
            if not pending:
                return min(strand.reply.version for strand in strands if strand.reply is not None)
            timeout = deadline.remaining(_IDLE_SECONDS if all(waits.values()) else RETRY_SECONDS)
            ready = dict(waiter.wait(poller, timeout) if waiter else poller.poll(timeout * 1000))
            if not timeout and not ready:
                stuck = next((strand for strand in pending if waits[strand] is None), pending[0])
                raise stuck.link.timed_out(deadline, "nobody, yet its lane has stalled")
    finally:
        for strand in pending:
            if strand.reply is None:
                strand.abandon()
