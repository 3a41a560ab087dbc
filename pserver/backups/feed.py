"""A primary's lane to one backup, with the entries that wait for it."""

import collections
import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from pserver.backups.entries import Entry, in_pieces, to_frame
from pserver.discovery.records import Copy
from pserver.shard.monitor import Monitor
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.lanes.dialling import candidates, dial
from pserver_proto.lanes.ends import Lane
from pserver_proto.lanes.payload import NOTHING
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.deadline import Deadline, persist
from pserver_proto.service_pb2 import OpenLaneRequest
from pserver_proto.wire.frames import SLOT_BYTES
from pserver_proto.wire.messages import decode_reply

log = logging.getLogger(__name__)

_OPEN_SECONDS = 5.0
_RETRY_SECONDS = 0.02
_ROOM_SECONDS = 0.02  # for which a borrowed entry waits for the lane, before it is copied


class _Waiting(NamedTuple):
    entry: Entry
    since: float


class Feed:
    """A thread sends the entries in order. `monitor` guards the counts, and wakes when they change.

    Times are by `clock`, which stands still while this daemon does.
    """

    def __init__(
        self,
        copy: Copy,
        pid: int,
        credentials: Credentials,
        monitor: Monitor,
        clock: Callable[[], float],
    ) -> None:
        self.copy, self.pid = copy, pid
        self.count = self.applied = 0  # of entries
        self.backlog = 0  # the bytes of those that are not applied
        self.ended: str | None = None  # why
        self.opened = self.heard = self.moved = clock()  # `moved` is when the backlog last did
        self.heard_at = time.monotonic()
        self._credentials, self._monitor, self._clock = credentials, monitor, clock
        self._unsent: collections.deque[_Waiting] = collections.deque()
        self._unanswered: collections.deque[list[_Waiting]] = collections.deque()  # by frame
        self._alarm, self._signal = socket.socketpair()
        self._is_awake = True
        self._lane: Lane | None = None
        self._sending = threading.Lock()  # for the lane. It is taken before the monitor's lock
        threading.Thread(target=self._run, name="feed", daemon=True).start()

    def put(self, entry: Entry) -> None:
        """It does not wait for the backup, except for a moment to save a copy."""
        if entry.is_borrowed:
            if self._send_at_once(entry):
                return
            entry = entry.owned()
        pieces = in_pieces(entry)
        with self._monitor.lock:
            self._unsent.extend(self._count(pieces))
            self._wake()

    def _count(self, entries: list[Entry]) -> list[_Waiting]:
        now = self._clock()
        if self.applied == self.count:
            self.moved = now
        self.count += len(entries)
        if self.ended:
            return []
        self.backlog += sum([entry.size for entry in entries])
        return [_Waiting(entry, now) for entry in entries]

    def _send_at_once(self, entry: Entry) -> bool:
        def is_free() -> bool:
            return not (self._unsent or self.ended) and bool(self._lane and self._lane.has_room())

        with self._monitor.lock, suppress(UnavailableError):  # the shard has closed
            self._monitor.wait(lambda: is_free() or self.ended, _ROOM_SECONDS)
        with self._sending:
            with self._monitor.lock:
                if not (self._lane and is_free()):
                    return False
                self._unanswered.append(self._count([entry._replace(parts=[])]))
            try:
                self._lane.send(*to_frame([entry]))
            except (OSError, UnavailableError) as error:
                self._note_break(error)
            if self._lane.unsent:
                with self._monitor.lock:
                    self._is_awake = False
                    self._wake()
        return True

    def _wake(self) -> None:
        if not self._is_awake and not self.ended:
            self._is_awake = True
            self._signal.send(b"\1")

    def end(self, reason: str) -> None:
        with self._monitor.lock:
            if not self.ended:
                self._signal.send(b"\1")
                self.ended, self.backlog, self.moved = reason, 0, self._clock()
                self._unsent.clear()
                self._monitor.wake()

    def _note_break(self, error: Exception) -> None:
        self.end(f"it has stopped, or its lane has broken ({error})")

    def await_backlog(self, most: int) -> None:
        if self.backlog > most:
            with self._monitor.lock:
                self._monitor.wait(lambda: self.backlog <= most)

    def await_applied(self) -> None:
        """Of all entries so far. Raises UnavailableError if the feed ends first."""
        with self._monitor.lock:
            count = self.count
            self._monitor.wait(lambda: self.applied >= count or self.ended)
        self.require_open()

    def require_open(self) -> None:
        if self.ended:
            raise UnavailableError(self.ended)

    @property
    def lag(self) -> float:
        with self._monitor.lock:
            oldest = self._unanswered[0] if self._unanswered else self._unsent
            return self._clock() - oldest[0].since if oldest else 0.0

    def _run(self) -> None:
        channel = Channel(self.copy.address, self._credentials, self.copy.id)
        with self._alarm, self._signal, closing(channel):
            try:
                lane = persist(lambda: _open(channel), Deadline(_OPEN_SECONDS), _RETRY_SECONDS)
                self._serve(lane)
            except (OSError, PServerError) as error:
                self._note_break(error)
            with self._sending:
                if self._lane:
                    self._lane.close()

    def _serve(self, lane: Lane) -> None:
        poller = select.poll()
        poller.register(self._alarm, select.POLLIN)
        self._lane, events = lane, dict[int, int]()
        while not self.ended:
            with self._sending:
                if lane.unsent:
                    lane.flush()
                if lane.socket.fileno() in events and (reply := lane.receive(NOTHING)) is not None:
                    self._note_reply(reply)
                while lane.has_room() and (entries := self._next_frame()):
                    lane.send(*to_frame(entries))
                poller.register(lane.socket, select.POLLIN | select.POLLOUT * bool(lane.unsent))
            with self._monitor.lock:
                self._monitor.wake()
            events = dict(poller.poll())
            if self._alarm.fileno() in events:
                self._alarm.recv(1 << 10)

    def _next_frame(self) -> list[Entry]:
        frame: list[_Waiting] = []
        room = SLOT_BYTES
        with self._monitor.lock:
            while self._unsent and (not frame or self._unsent[0].entry.size <= room):
                frame.append(self._unsent.popleft())
                room -= frame[-1].entry.size
            if frame:
                self._unanswered.append(frame)
            self._is_awake = bool(frame)
        return [waiting.entry for waiting in frame]

    def _note_reply(self, reply: bytes) -> None:
        if reply:
            decode_reply(reply)  # which raises its error
        with self._monitor.lock:
            frame = self._unanswered.popleft()
            self.applied, self.moved = self.applied + len(frame), self._clock()
            self.backlog -= sum([waiting.entry.size for waiting in frame])


def _open(channel: Channel) -> Lane:
    for transport in candidates("auto"):
        request = OpenLaneRequest(direct=transport != "grpc")
        try:
            return dial(transport, channel, channel.call("OpenLane", request, 1.0), _OPEN_SECONDS)
        except OSError as error:
            if transport == "tcp":
                log.warning("no direct lane to %s (%s), so gRPC is used", channel.address, error)
    raise UnavailableError(f"no lane to {channel.address} could be opened")
