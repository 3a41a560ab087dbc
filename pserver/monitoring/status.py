"""A shard's report on itself."""

import collections
import hashlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pserver.checkpoints.directory import CheckpointDir
from pserver.monitoring.traffic import Traffic
from pserver.shard.shard import Shard
from pserver.threads import call_within
from pserver_proto.release import THIS_RELEASE
from pserver_proto.status_pb2 import (
    CheckpointStatus,
    Protection,
    ShardStatus,
    StepSeconds,
    TableStatus,
    TrainerStatus,
)

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table

_RATE_SECONDS = 5.0
_LISTING_SECONDS = 1.0


class Reporter:
    def __init__(
        self,
        shard: Shard,
        directory: CheckpointDir | None,
        protection: Callable[[], Protection | None] = lambda: None,
    ) -> None:
        self.traffic, self._protection = Traffic(), protection
        self._shard, self._directory = shard, directory
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._rate = 0.0
        self._newest: tuple[str, float] | None = None  # stands while the folder is slow or away
        self._updates_before = self._applied()

    def _applied(self) -> int:
        job = self._shard.job.report()
        return job.version - job.lost

    @property
    def updates(self) -> int:
        """How many updates the daemon has applied since it started."""
        return self._applied() - self._updates_before

    def sample(self) -> None:
        """Update the rate of updates. Call it several times a second, from one thread."""
        now, updates, samples = time.monotonic(), self.updates, self._samples
        while samples and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        if samples and now > samples[0][0]:
            self._rate = max(0, updates - samples[0][1]) / (now - samples[0][0])
        samples.append((now, updates))

    def status(self) -> ShardStatus:
        shard, job, totals = self._shard, self._shard.job.report(), self.traffic.totals()
        specs = shard.parameters() or ()
        tables = {table.spec.name: _table_status(shard, table) for table in shard.tables}
        slowest, now = min((member.round for member in job.trainers), default=0), time.monotonic()
        protection, (done, total) = self._protection(), shard.work.read()
        return ShardStatus(
            pid=os.getpid(),
            protection=protection,
            work_done=done,
            work_total=total,
            resizing=shard.is_resizing or bool(shard.joins),
            index=shard.place.shard,
            release=THIS_RELEASE,
            device=shard.device.name,
            initialized=job.initialized,
            policy=job.policy.to_proto(),
            version=job.version,
            lost=job.lost,
            updates_per_second=self._rate,
            parameter_bytes=sum(shard.place.size(spec) * spec.dtype.itemsize for spec in specs),
            memory_bytes=shard.budget.used,
            memory_limit_bytes=shard.budget.limit,
            table_rows={name: table.rows for name, table in tables.items()},
            tables=tables,
            received_bytes=totals.received_bytes,
            sent_bytes=totals.sent_bytes,
            checkpoint=self._newest_checkpoint(),
            waiting_for=job.waiting_for,
            warnings=[*_lack_of_backups(protection), *shard.warnings.texts],
            step_seconds=StepSeconds(
                receiving=totals.receiving_seconds,
                waiting=shard.job.waiting_seconds,
                updating=shard.job.updating_seconds,
                sending=totals.sending_seconds,
            ),
            trainers=[
                TrainerStatus(
                    name=member.name,
                    round=member.round,
                    staleness=member.round - slowest,
                    seconds_since_seen=now - member.last_seen,
                )
                for member in job.trainers
            ],
        )

    def _newest_checkpoint(self) -> CheckpointStatus | None:
        if self._directory:
            self._newest = call_within(_LISTING_SECONDS, self._directory.newest, self._newest)
        if not self._newest:
            return None
        name, written = self._newest
        return CheckpointStatus(name=name, age_seconds=max(0, time.time() - written))


def _lack_of_backups(protection: Protection | None) -> list[str]:
    """Only for the status, since a trainer can do nothing about it."""
    if not protection or (count := sum(b.in_sync for b in protection.backups)) >= protection.wanted:
        return []
    if count:
        return [f"only {count} of its {protection.wanted} backups are in sync"]
    return ["UNPROTECTED: no backup is in sync, so its primary's death would lose updates"]


def _table_status(shard: Shard, table: "Table") -> TableStatus:
    name = table.spec.name
    # Metrics need no token. With the job's id in the hash, their reader cannot try out names.
    label = hashlib.sha256(ascii([shard.job.id, name]).encode()).hexdigest()[:10]
    size = table.stored_bytes + shard.loads.claimed_bytes(name)
    return TableStatus(rows=len(table.rows), bytes=size, label=label, **vars(table.rows.tally))
