"""A primary's lane to one backup, with the entries that wait for it."""

import collections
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

_OPEN_SECONDS = 5.0
_RETRY_SECONDS = 0.02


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
        threading.Thread(target=self._run, name="feed", daemon=True).start()

    def put(self, entry: Entry) -> None:
        """It never waits for the backup."""
        pieces, now = in_pieces(entry), self._clock()
        with self._monitor.lock:
            if self.applied == self.count:
                self.moved = now
            self.count += len(pieces)
            if not self.ended:
                self.backlog += entry.size
                self._unsent.extend([_Waiting(piece, now) for piece in pieces])
                self._wake()

    def _wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self._signal.send(b"\1")

    def end(self, reason: str) -> None:
        with self._monitor.lock:
            if not self.ended:
                self.ended, self.backlog, self._is_awake = reason, 0, False
                self._unsent.clear()
                self._wake()
                self._monitor.wake()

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
                with closing(lane):
                    self._serve(lane)
            except (OSError, PServerError) as error:
                self.end(f"its lane broke ({error})")

    def _serve(self, lane: Lane) -> None:
        poller = select.poll()
        poller.register(self._alarm, select.POLLIN)
        while not self.ended:
            while lane.has_room() and (entries := self._next_frame()):
                lane.send(*to_frame(entries))
            poller.register(lane.socket, select.POLLIN | select.POLLOUT * bool(lane.unsent))
            events = dict(poller.poll())
            if self._alarm.fileno() in events:
                self._alarm.recv(1 << 10)
            if lane.unsent:
                lane.flush()
            if lane.socket.fileno() in events and (reply := lane.receive(NOTHING)) is not None:
                if reply:
                    decode_reply(reply)
                self._note_reply()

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

    def _note_reply(self) -> None:
        with self._monitor.lock:
            frame = self._unanswered.popleft()
            self.applied, self.moved = self.applied + len(frame), self._clock()
            self.backlog -= sum([waiting.entry.size for waiting in frame])
            self._monitor.wake()


def _open(channel: Channel) -> Lane:
    for transport in candidates("auto", channel):
        request = OpenLaneRequest(direct=transport != "grpc")
        with suppress(OSError):
            return dial(transport, channel, channel.call("OpenLane", request, 1.0), _OPEN_SECONDS)
    raise UnavailableError(f"no lane to {channel.address} could be opened")
