"""A shard's primary: it feeds the backups, and keeps the record true."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from pserver.backups import entries, timing
from pserver.backups.copying import FirstCopy
from pserver.backups.feed import Feed
from pserver.backups.standing import Standing
from pserver.backups.stream import RESIZING, Follower, Stream
from pserver.discovery.peers import Peer
from pserver.discovery.records import Copy, Record
from pserver.flags import Settings, flag_name
from pserver.logic import hosts
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, PServerError, StateError, UnavailableError
from pserver_proto.net.addresses import Address, parse_address
from pserver_proto.status_pb2 import BackupStatus, Protection

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # before a handover: the backups may be stopping too, or a spare be on its way


class Primary:
    """A Role. Replies wait for every backup that the record lists, or may come to list."""

    def __init__(
        self,
        shard: Shard,
        standing: Standing,
        settings: Settings,
        is_stopping: Callable[[], object],
    ) -> None:
        self._is_stopping = is_stopping  # then the backups may be stopping too, which is no fault
        self._shard, self._standing, self._settings = shard, standing, settings
        self._stream = Stream(shard, self._is_current)
        self._listed: set[Follower] = set()  # by the record, or by a write whose outcome is unknown
        self._is_unsure = False  # of that outcome
        self._is_handing_over = self._is_withdrawing = self._is_closed = False
        self._admitting = threading.Lock()
        self._was_at_risk = False
        shard.copies, standing.on_read = standing.describe, self._wake
        threading.Thread(target=self._run, name="primary", daemon=True).start()

    @property
    def _record(self) -> Record:
        assert self._standing.record
        return self._standing.record

    @property
    def is_replaced(self) -> bool:
        return self._record.primary != self._standing.copy

    def _is_current(self) -> bool:
        """No backup has taken over while it still calls, and no spare while the lease lasts."""
        now = time.monotonic()
        if self.is_replaced:
            return False
        if heard := [follower.feed.heard_at for follower in self._in_sync()]:
            return now < min(heard) + timing.SILENT_BACKUP
        return now < self._standing.confirmed_until

    def _in_sync(self) -> list[Follower]:
        listed = self._record.backups
        return [follower for follower in self._stream.followers if follower.feed.copy in listed]

    def _wake(self) -> None:
        with self._stream.monitor.lock:
            self._stream.monitor.wake()

    def close(self) -> None:
        self._is_closed = True
        self._standing.on_read = lambda: None  # the Standing must not keep the shard in memory
        self._stream.close()

    # Backups come

    def follow(self, request: pb.FollowRequest) -> pb.FollowResponse:
        with self._admitting:
            follower = next(
                (f for f in self._stream.followers if f.feed.copy.id == request.copy), None
            )
            if request.HasField("candidate"):
                return pb.FollowResponse(is_fed=bool(follower or self._admit(request)))
        if follower is None:
            return pb.FollowResponse()
        feed, monitor = follower.feed, self._stream.monitor

        def is_in_sync() -> bool:
            return feed.copy in self._record.backups

        with monitor.lock:
            feed.heard, feed.heard_at, was_in_sync = (
                self._shard.uptime(),
                time.monotonic(),
                is_in_sync(),
            )
            monitor.wake()
            monitor.wait(
                lambda: self._is_handing_over if was_in_sync else is_in_sync(), timing.FOLLOW
            )
        take_over = is_in_sync() and self._is_handing_over
        return pb.FollowResponse(
            is_fed=not feed.ended, take_over=take_over, is_in_sync=is_in_sync()
        )

    def _admit(self, request: pb.FollowRequest) -> bool:
        candidate, shard, stream = request.candidate, self._shard, self._stream
        has_other_size = candidate.flags.get("shards") != str(shard.place.shards)
        if (
            shard.is_resizing
            or self._is_withdrawing
            or (has_other_size and shard.layout is not None)
        ):
            raise UnavailableError(RESIZING)
        self._require_same(candidate.flags)
        if parse_address(candidate.address) == self._standing.copy.address:
            raise InvalidArgumentError(
                f"the primary of {shard.place} has the address {candidate.address}; give each "
                "daemon its own in --advertise"
            )
        taken = self._hosts([each for each in stream.followers if not each.feed.ended])
        if candidate.is_check or not hosts.has_place_for(
            candidate.host, taken, self._settings.backups
        ):
            return False
        if self._is_closed:
            raise UnavailableError("the shard is shutting down")
        if candidate.entries_version < entries.VERSION:
            raise StateError(f"{shard.place} runs a later release; upgrade this daemon too")
        if 0 < candidate.memory_limit_bytes < shard.budget.used:
            raise StateError(
                f"{shard.place} holds {shard.budget.used} bytes, and this daemon has room for "
                f"{candidate.memory_limit_bytes}; give it more memory, or raise --max-memory"
            )
        copy = Copy(request.copy, parse_address(candidate.address), candidate.host)
        feed = Feed(copy, candidate.pid, self._settings.credentials, stream.monitor, shard.uptime)
        stream.add(follower := Follower(feed))
        threading.Thread(target=self._copy_to, args=(follower,), name="copy", daemon=True).start()
        return True

    def _require_same(self, flags: Mapping[str, str]) -> None:
        for name, own in self._settings.shared_flags(self._shard.place.shards).items():
            if flags.get(name, own) != own:
                raise InvalidArgumentError(
                    f"{flag_name(name)} is {flags[name]} here, but {own} on the primary of "
                    f"{self._shard.place}; give all copies of a shard the same"
                )

    def _hosts(self, followers: list[Follower]) -> list[str]:
        return [self._standing.copy.host, *(follower.feed.copy.host for follower in followers)]

    def _copy_to(self, follower: Follower) -> None:
        log.info("copying %s to a new backup at %s", self._shard.place, follower.feed.copy.address)
        try:
            FirstCopy(self._shard, self._stream, follower).run()
            follower.is_complete = True
        except (PServerError, MemoryError) as error:
            follower.feed.end(str(error) or "the primary has no memory to copy from")

    # Backups go

    def _run(self) -> None:
        while not self._is_closed and not self.is_replaced:
            with suppress(PServerError):  # Standing has logged it
                self._update_record()
            time.sleep(_TICK_SECONDS)
        self._stream.close()

    def _update_record(self) -> None:
        leaving = {f: reason for f in self._stream.followers if (reason := self._fault_of(f))}
        staying = [f for f in self._stream.followers if f.is_complete and f not in leaving]
        if position := hosts.surplus(self._hosts(staying), self._settings.backups):
            leaving[staying.pop(position - 1)] = "a backup on another machine takes its place"
        for follower in [follower for follower in leaving if follower not in self._listed]:
            self._remove(follower, leaving.pop(follower))
        record, joining = self._record, [f for f in staying if f not in self._in_sync()]
        if leaving or joining or self._is_unsure or record.is_lost or self._standing.has_lapsed:
            self._listed, self._is_unsure = self._listed | {*staying}, True
            wanted = record.with_backups(follower.feed.copy for follower in staying)
            if self.is_replaced or not self._standing.swap(self._shard.place, wanted):
                return
            self._listed, self._is_unsure = {*staying}, False
            for follower, reason in leaving.items():
                self._remove(follower, reason)
            for feed in (follower.feed for follower in joining):
                seconds = self._shard.uptime() - feed.opened
                log.info("the backup at %s is in sync, after %.1f s", feed.copy.address, seconds)
        self._log_protection()

    def _fault_of(self, follower: Follower) -> str | None:
        feed, now = follower.feed, self._shard.uptime()
        if self._is_withdrawing:
            return "this daemon gives the shard up"
        if feed.ended and self._is_stopping() and now - feed.moved < _GRACE_SECONDS:
            return None  # if only its lane has broken, the backup is about to take over
        is_quick = follower.is_awaited and feed.applied >= follower.slow_count
        stall = timing.STALLED_BACKUP if is_quick else timing.STALLED_COPY
        if now - feed.heard > timing.SILENT_BACKUP:
            return feed.ended or "it has gone silent"
        if feed.applied < feed.count and now - feed.moved > stall:
            return feed.ended or f"it has applied nothing for {stall:g} s"
        return feed.ended

    def _remove(self, follower: Follower, reason: str) -> None:
        level = logging.INFO if self._is_stopping() or self._is_withdrawing else logging.WARNING
        log.log(level, "gave up the backup at %s: %s", follower.feed.copy.address, reason)
        self._stream.remove(follower, reason)

    def _log_protection(self) -> None:
        is_at_risk = self._shard.job.has_model and not (
            self._record.backups or self._is_withdrawing
        )
        if is_at_risk and not self._was_at_risk and not self._is_stopping():
            log.warning("%s is UNPROTECTED: it has no backup in sync", self._shard.place)
        self._was_at_risk = is_at_risk

    def hand_over(self) -> bool:
        """Have a backup take over, also one that is still copying. Returns whether one has."""
        # A rewritten record shows other shards that no takeover is under way.
        self._is_unsure = True
        waited = alone = unanswered = 0.0
        while not self.is_replaced and alone < _GRACE_SECONDS and unanswered < timing.TAKEOVER:
            time.sleep(_TICK_SECONDS)
            followers = [each for each in self._stream.followers if not each.feed.ended]
            waited, alone = waited + _TICK_SECONDS, 0 if followers else alone + _TICK_SECONDS
            if waited >= _GRACE_SECONDS:
                self._is_handing_over = True
                self._wake()
                unanswered += _TICK_SECONDS * any(each.is_complete for each in followers)
        self._is_handing_over = False
        return self.is_replaced

    def withdraw(self) -> None:
        """Let the backups go, so that none takes over."""
        with self._admitting:
            self._is_withdrawing = True
        end = time.monotonic() + timing.TAKEOVER
        while self._stream.followers and not self.is_replaced and time.monotonic() < end:
            time.sleep(_TICK_SECONDS)

    def switch(self, make: Callable[[], Shard]) -> Shard:
        shard = self._stream.switch(make)
        self._standing.place, shard.copies = shard.place, self._standing.describe
        self._shard = shard
        return shard

    # The job's other daemons

    def _records(self, count: int) -> list[Record]:
        indices = range(count or self._shard.place.shards)
        records = self._standing.read(indices)
        if missing := [str(index) for index in indices if index not in records]:
            why = (
                "no daemon has claimed" if self._standing.in_touch else "no record is in reach for"
            )
            raise UnavailableError(f"{why} shard {', '.join(missing)}")
        return [records[index] for index in indices]

    def peers(self, count: int = 0) -> list[Peer]:
        return [
            Peer(
                r.primary.address, r.boot_id, r.is_replaceable, tuple(b.address for b in r.backups)
            )
            for r in self._records(count)
        ]

    def count_spares(self) -> int | None:
        self._standing.read([])
        return len(self._standing.spares) if self._settings.etcd else None

    def others(self) -> list[Address]:
        records = self._standing.read(range(self._shard.place.shards)).values()
        copies = [copy for record in records for copy in record.copies]
        copies += [follower.feed.copy for follower in self._stream.followers]
        addresses = [copy.address for copy in copies if copy != self._standing.copy]
        return [*dict.fromkeys([*self._standing.spares, *addresses])]

    def protection(self) -> Protection:
        in_sync, now = self._in_sync(), self._shard.uptime()
        backups = [
            BackupStatus(
                address=str(follower.feed.copy.address),
                pid=follower.feed.pid,
                in_sync=follower in in_sync and not follower.feed.ended,
                lag_seconds=follower.feed.lag
                if follower.is_awaited
                else now - follower.feed.opened,
            )
            for follower in self._stream.followers
        ]
        wanted, shards = self._settings.backups, self._shard.place.shards
        return Protection(wanted=wanted, shards=shards, epoch=self._record.epoch, backups=backups)
