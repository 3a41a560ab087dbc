"""A shard's backup: it applies what its primary sends, and takes over when that fails."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import closing

from pserver.backups import timing
from pserver.backups.entries import Decoder
from pserver.backups.replay import Replay
from pserver.backups.standing import Standing
from pserver.discovery.records import Record
from pserver.flags import Settings
from pserver.lanes.session import Frame
from pserver.monitoring.traffic import Meter
from pserver.resizing.move import Move
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, StateError, for_caller
from pserver_proto.model.tensors import Array
from pserver_proto.net.channels import Channel
from pserver_proto.status_pb2 import BackupStatus, Protection, ShardStatus
from pserver_proto.wire.frames import NO_BYTES, ReplyBuffer
from pserver_proto.wire.messages import encode_error

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05


class Backup:
    """It is also the session of the one lane that its primary opens."""

    def __init__(self, shard: Shard, standing: Standing, settings: Settings) -> None:
        assert standing.record
        self.meter = Meter()
        self.is_in_sync = False  # as the primary last said
        self.has_ended = self.has_taken_over = False
        self._standing, self._settings, self._followed = standing, settings, standing.record
        self._replay, self._lock = Replay(shard), threading.Lock()
        self._has_lane = self._is_damaged = False
        self._alarm: str | None = None  # a reason to take over that does not pass
        self._heard = self._began = shard.uptime()
        self._closed = threading.Event()
        threading.Thread(target=self._call_primary, name="follow", daemon=True).start()

    @property
    def shard(self) -> Shard:
        return self._replay.shard

    @property
    def move(self) -> Move | None:
        return self._replay.move

    @property
    def _record(self) -> Record:
        assert self._standing.record
        return self._standing.record

    # The lane

    def open(self) -> "Backup":
        return self

    def serve(self, frames: Iterator[Frame], _: ReplyBuffer) -> Iterator[Frame]:
        decoder, is_own = Decoder(), False
        try:
            for message, payload in frames:
                with self._lock:
                    if self._closed.is_set() or (self._has_lane and not is_own):
                        raise StateError("this backup takes no more changes from this lane")
                    self._has_lane = is_own = True
                    self._apply(decoder, message, payload)
                yield b"", NO_BYTES
        except PServerError as error:
            yield self.refuse(error), NO_BYTES
        finally:
            if is_own:
                self._alarm = self._alarm or "its lane has closed"

    def _apply(self, decoder: Decoder, message: bytes, payload: Array) -> None:
        try:
            for command in decoder.commands(message, payload):
                self._replay.run(command)
        except Exception as error:
            self._is_damaged, failure = True, for_caller(error)
            log.error("this backup cannot follow its primary: %s", failure)
            raise failure from None

    def refuse(self, error: PServerError) -> bytes:
        return encode_error(error)

    # Watching the primary

    def _call_primary(self) -> None:
        primary, request = self._followed.primary, pb.FollowRequest(copy=self._standing.copy.id)
        channel = Channel(primary.address, self._settings.credentials, self._followed.boot_id)
        with closing(channel):
            while not self._closed.is_set():
                try:
                    reply = channel.call("Follow", request, timing.SILENT_PRIMARY / 2)
                except PServerError:
                    self._closed.wait(_RETRY_SECONDS)
                    continue
                self._heard, self.is_in_sync = self.shard.uptime(), reply.is_in_sync
                if reply.take_over or not reply.is_fed:
                    self._alarm = (
                        "it is stopping" if reply.take_over else "it sends no more changes"
                    )
                    self._closed.wait(timing.FOLLOW)  # the primary then holds no call

    def tick(self) -> bool:
        """Call it several times a second. Returns `has_ended`."""
        self.shard.uptime.tick()
        self._standing.place = self.shard.place  # which a resize changes
        is_silent = self.shard.uptime() - self._heard > timing.SILENT_PRIMARY
        reason = self._alarm or ("it has gone silent" if is_silent else None)
        if reason or self._is_damaged or self._record.boot_id != self._followed.boot_id:
            try:
                self._claim()
            except PServerError:  # the state is kept until the record can be reached
                return False
            self._end(reason)
        return self.has_ended

    def _claim(self) -> None:
        """It applies changes until the record is written, so a failed attempt disturbs nothing."""
        standing = self._standing
        standing.refresh()
        while standing.copy in self._record.backups and not self._is_damaged:
            standing.swap(self.shard.place, self._record.taken_over_by(standing.copy))

    def _end(self, reason: str | None) -> None:
        self.close()
        standing, place = self._standing, self.shard.place
        standing.place = place
        self.has_ended = True
        self.has_taken_over = self._record.primary == standing.copy and not self._is_damaged
        if self.has_taken_over:
            self.shard.take_over(
                self._record.boot_id, self._replay.images, self._replay.unfinished()
            )
            self._replay.finish_drops()
            log.warning("took over %s from %s: %s", place, self._followed.primary.address, reason)
        else:
            log.warning("no longer a backup of %s, so this daemon drops its copy", place)

    def close(self) -> None:
        with self._lock:
            self._closed.set()

    def status(self) -> ShardStatus:
        place, is_in_sync = self.shard.place, self.is_in_sync
        own = BackupStatus(
            address=str(self._standing.copy.address), pid=os.getpid(), in_sync=is_in_sync
        )
        own.lag_seconds = 0 if is_in_sync else self.shard.uptime() - self._began
        protection = Protection(
            wanted=self._settings.backups,
            shards=place.shards,
            epoch=self._followed.epoch,
            primary=str(self._followed.primary.address),
            backups=[own],
        )
        return ShardStatus(index=place.shard, pid=own.pid, protection=protection)
