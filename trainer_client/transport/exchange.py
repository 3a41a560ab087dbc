"""Runs a list of calls on every shard at once, from one thread, through any broken lanes."""

import logging
import select
import time
from collections.abc import Callable, Iterable, Sequence

from pserver_proto.errors import PServerError, StateError, UnavailableError
from pserver_proto.lanes.ends import Lane
from pserver_proto.lanes.payload import Call
from pserver_proto.net.deadline import Deadline
from pserver_proto.wire.messages import LAST, Outcome, decode_reply
from trainer_client.transport.link import RETRY_SECONDS, Link
from trainer_client.transport.silence import Silence

log = logging.getLogger(__name__)

_NO_CALL = Call(b"")
_IDLE_SECONDS = 0.1
_NO_REPLY = "is waiting for no trainer, but sent no reply"


class ShardExchange:
    """One shard's part of an exchange. It advances on its own, whatever the others do.

    `header` gives the bytes that open it on each new lane, and may raise. `on_done` gets the last
    reply as soon as it is there. If `calls` is None they are not known yet: `add` them, and `end`.
    """

    reply: Outcome | None = None
    descriptor = -1  # of its lane
    has_sent = False  # whether the shard may hold something that this exchange sent
    last_break = ""  # why its lane last broke
    _lane: Lane | None = None
    _sent = _answered = 0
    _opening = b""
    _retry_at = 0.0

    def __init__(
        self,
        link: Link,
        calls: Sequence[Call] | None,
        header: Callable[[], bytes] = bytes,
        on_done: Callable[[Outcome], None] | None = None,
    ) -> None:
        self.link, self._boot_id = link, link.lane_boot_id
        self._calls = [] if calls is None else list(calls or [_NO_CALL])
        self._last = len(self._calls) - 1  # -1 until it is known
        self._header, self._on_done = header, on_done

    def add(self, call: Call) -> None:
        """Another thread may be advancing it meanwhile."""
        self._calls.append(call)

    def end(self, calls: Sequence[Call]) -> None:
        self._calls += calls or [_NO_CALL]
        self._last = len(self._calls) - 1

    def advance(self, deadline: Deadline, events: int) -> int:
        """Do what its lane's `events` allow. Returns those to wait for, or 0 if it is done or has
        no lane."""
        try:
            lane = self._lane or self._attach(deadline)
            if lane is None:
                return 0
            if events & ~select.POLLOUT:
                due = self._calls[self._answered] if self._answered < self._sent else _NO_CALL
                message = lane.receive(due.received)
                if message is not None:
                    is_last = self._take(message)
                    deadline.restart()  # a large transfer may take longer than any one wait
                    if is_last:
                        return 0
            if lane.unsent:
                lane.flush()
            while self._sent < len(self._calls) and lane.has_room():
                message, payload, _ = self._calls[self._sent]
                ending = LAST if self._sent == self._last else b""
                lane.send(self._opening + message + ending, payload)
                self._sent, self._opening, self.has_sent = self._sent + 1, b"", True
        except (OSError, UnavailableError) as error:
            if isinstance(error, TimeoutError) and error.errno is None:
                raise  # not the socket's: a signal handler has raised it
            self.last_break = str(error)
            self.abandon()
            return 0
        return select.POLLIN | select.POLLOUT if lane.unsent else select.POLLIN

    def abandon(self) -> None:
        self.link.close_lane()
        self._lane, self._retry_at = None, time.monotonic() + RETRY_SECONDS

    def _attach(self, deadline: Deadline) -> Lane | None:
        if self._retry_at and time.monotonic() < self._retry_at:
            return None
        try:
            self._opening = self._header()
            lane = self._lane = self.link.lane or self.link.open_lane(deadline)
        except StateError:  # the shard has lost its model, and with it all that was sent
            self.has_sent = False
            raise
        if self._boot_id != self.link.lane_boot_id:  # another daemon needs all calls again
            for call in self._calls[: self._answered]:
                call.received.forget()
            self._boot_id, self._answered = self.link.lane_boot_id, 0
        self._sent, self.descriptor = self._answered, lane.socket.fileno()
        return lane

    def _take(self, message: bytes) -> bool:
        """Returns whether this reply was the last."""
        is_last = self._answered == self._last
        if message or is_last:
            try:
                reply = decode_reply(message)
            except PServerError as error:
                error.add_note(f"from {self.link}")
                raise
            self._calls[self._answered].received.note(reply)
            if is_last:
                self.reply = reply
                if self._on_done:
                    self._on_done(reply)
        self._answered += 1
        return is_last


def exchange(parts: Sequence[ShardExchange], deadline: Deadline) -> int:
    """Returns the lowest version that the shards report."""
    poller, waiter, versions = select.poll(), parts[0].link.waiter, []
    watched: dict[int, ShardExchange] = {}  # by descriptor
    due = dict.fromkeys(parts, 0)  # with their events
    silences: dict[ShardExchange, Silence] = {}
    try:
        while True:
            laneless = {}
            for part, events in due.items():
                if awaited := part.advance(deadline, events):
                    watched[part.descriptor] = part
                    poller.register(part.descriptor, awaited)
                elif part.reply is None:
                    laneless[part] = 0
                else:
                    versions.append(part.reply.version)
            if not watched and not laneless:
                return min(versions)
            timeout = deadline.remaining(RETRY_SECONDS if laneless else _IDLE_SECONDS)
            ready = waiter.wait(poller, timeout)
            due = laneless
            if ready:
                silences = {}
            else:
                stuck = next(iter(laneless or watched.values()))
                cause = stuck.last_break and f"; its lane last broke with: {stuck.last_break}"
                stuck.link.check_wait(deadline, _NO_REPLY + cause)
                ready = _abandon_broken(watched.values(), silences, deadline)
            for descriptor, events in ready:
                poller.unregister(descriptor)
                due[watched.pop(descriptor)] = events
    except BaseException:
        for part in parts:
            if part.reply is None:
                part.abandon()
        raise


def _abandon_broken(
    waiting: Iterable[ShardExchange], silences: dict[ShardExchange, Silence], deadline: Deadline
) -> list[tuple[int, int]]:
    """Returns the descriptors of the lanes that it closed, each with no event."""
    closed = []
    for part in waiting:
        if silences.setdefault(part, Silence(part.link)).lane_is_broken(deadline):
            log.warning("the lane to %s has fallen silent, so it is opened again", part.link)
            part.abandon()
            del silences[part]
            closed.append((part.descriptor, 0))
    return closed
