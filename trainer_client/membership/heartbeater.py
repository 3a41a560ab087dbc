"""A trainer's membership of one shard, kept alive beside the training loop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, Self

import grpc

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.lane_pb2 import Header, Request
from pserver_proto.net.deadline import Deadline
from trainer_client.transport.link import RETRY_SECONDS, Link, ResizedError

_BEATS_PER_LEASE = 10
_LEAVE_SECONDS = 1.0  # short: closing the stream also drops the trainer
_FINISH_SECONDS = 5.0  # longer: only Leave ends a job under --exit-when-done


class Heartbeater:
    """A thread holds the Attend stream, and opens another when it breaks. That also takes the
    trainer back to a restarted shard, even in the middle of a slow step."""

    def __init__(self, link: Link, hello: pb.Heartbeat, follow_layout: Callable[[], None]) -> None:
        """It does nothing until `start`."""
        self.link, self.trainer, self._follow_layout = link, hello.trainer, follow_layout
        self.boot_id = ""  # of the daemon that last accepted this identity
        self.header = b""  # a serialised Request that names the identity and that boot
        self.failure: PServerError | None = None  # once set, this identity is over
        self.confirmation: pb.SeatRequest | None = None
        self.round = 0  # the next to be pushed to this shard
        self.progress: tuple[int, int] | None = None  # the latest version, and count of trainers
        self._hello = hello
        self._first: pb.Attendance | None = None
        self._answered = threading.Event()
        self._leaving = threading.Event()  # no stream is opened any more
        self._has_left = self._has_retried = False
        self._interval = 0.05
        self._stream: Any = None

    def start(self) -> Self:
        threading.Thread(target=self._run, name=f"pserver-{self.link.index}", daemon=True).start()
        return self

    def beside(self, link: Link, boot_id: str, round: int) -> "Heartbeater":
        """One for a shard of a new layout, whose daemon had this identity under that boot id."""
        other = Heartbeater(link, self._hello, self._follow_layout)
        other.confirmation, other.round, other.progress = self.confirmation, round, self.progress
        other._accepted_by(boot_id)
        return other.start()

    def _accepted_by(self, boot_id: str) -> None:
        header = Header(trainer=self.trainer, boot=boot_id)
        self.header, self.boot_id = Request(header=header).SerializeToString(), boot_id

    def wait_until_joined(self, deadline: Deadline) -> pb.Attendance:
        while not self._answered.wait(deadline.remaining(RETRY_SECONDS)):
            if (layout := self.link.channel.layout) is not None and self._has_retried:
                self.link.check_layout(layout)
            self.link.check_wait(deadline, "is waiting for no trainer, but let none join")
        self.require_alive()
        assert self._first
        return self._first

    def require_alive(self) -> None:
        if self.failure:
            raise type(self.failure)(f"{self.link}: {self.failure}")

    @property
    def version(self) -> int:
        """The shard's, as last heard."""
        return self.progress[0] if self.progress else 0

    def note_progress(self, version: int, trainers: int) -> None:
        self.progress = max(version, self.version), trainers

    def leave(self, takeover: Deadline, *, finished: bool) -> None:
        """`takeover` bounds the wait for a backup, which would otherwise wait for a lease."""
        self._leaving.set()
        request = pb.LeaveRequest(trainer=self._hello.trainer, finished=finished)
        seconds = _FINISH_SECONDS if finished else _LEAVE_SECONDS
        with suppress(PServerError, ResizedError):
            if self.link.has_backups:
                self.link.call("Leave", request, takeover)
            else:
                self.link.channel.call("Leave", request, seconds)
        self.stop()

    def stop(self) -> None:
        self._leaving.set()
        self._has_left = True
        if self._stream:
            self._stream.cancel()

    def _run(self) -> None:
        while not self._leaving.is_set():
            try:
                with self.link.noticing_resizes() if self.link.index == 0 else nullcontext():
                    self._attend()
            except UnavailableError:
                self._has_retried = True
            except ResizedError:  # the trainer may be in the middle of a slow step
                self._has_retried = True
                self._follow_layout()
            except PServerError as error:
                self.failure = error
                break
            except Exception as error:  # as when gRPC cannot start a thread for the stream
                self.failure = PServerError(f"the heartbeats failed with {error!r}")
                break
            self._leaving.wait(RETRY_SECONDS)
        self._answered.set()

    def _attend(self) -> None:
        channel, ended = self.link.channel, threading.Event()
        try:
            self._stream = channel.attend(self._heartbeats(ended))
            for reply in self._stream:
                self._accepted_by(reply.boot)
                self._interval = reply.lease_seconds / _BEATS_PER_LEASE
                if reply.HasField("progress"):
                    self.note_progress(reply.progress.version, reply.progress.trainers)
                self._first = self._first or reply
                self._answered.set()
        except grpc.RpcError as error:
            raise channel.translate(error) from None
        finally:
            ended.set()

    def _heartbeats(self, ended: threading.Event) -> Iterator[pb.Heartbeat]:
        hello = pb.Heartbeat(
            boot=self.boot_id, seat=self.confirmation, addresses=self.link.all_addresses
        )
        hello.MergeFrom(self._hello)
        if self.confirmation:
            hello.seat.round = self.round
            if self.progress:
                hello.seat.progress.version, hello.seat.progress.trainers = self.progress
        yield hello
        while not ended.wait(self._interval) and not self._has_left:
            yield pb.Heartbeat()
