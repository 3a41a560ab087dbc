"""A shard's report on itself."""

import collections
import time
from contextlib import suppress

from pserver.checkpoints.directory import CheckpointDir
from pserver.monitoring.traffic import Traffic
from pserver.shard.shard import Shard
from pserver_proto.status_pb2 import ShardStatus, StepSeconds, TrainerStatus

_RATE_SECONDS = 5.0


class Reporter:
    def __init__(self, shard: Shard, directory: CheckpointDir | None) -> None:
        self.traffic = Traffic()
        self._shard, self._directory = shard, directory
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._rate = 0.0
        self._updates_before = shard.gate.job.version - shard.gate.job.lost

    @property
    def updates(self) -> int:
        """Of this boot. A restored shard's version also counts what it lost."""
        with self._shard.gate.locked() as job:
            return job.version - job.lost - self._updates_before

    def sample(self) -> None:
        """Call it several times a second, from one thread."""
        now, updates, samples = time.monotonic(), self.updates, self._samples
        while samples and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        if samples and now > samples[0][0]:
            self._rate = max(0, updates - samples[0][1]) / (now - samples[0][0])
        samples.append((now, updates))

    def status(self) -> ShardStatus:
        status, gate, totals = _job_status(self._shard), self._shard.gate, self.traffic.totals()
        status.updates_per_second = self._rate
        status.received_bytes, status.sent_bytes = totals.received_bytes, totals.sent_bytes
        status.step_seconds.CopyFrom(
            StepSeconds(
                receiving=totals.receiving_seconds,
                waiting=gate.waiting_seconds,
                updating=gate.updating_seconds,
                sending=totals.sending_seconds,
            )
        )
        with suppress(OSError):
            if newest := self._directory and self._directory.newest():
                status.checkpoint.name = newest[0]
                status.checkpoint.age_seconds = max(0, time.time() - newest[1])
        return status


def _job_status(shard: Shard) -> ShardStatus:
    now = time.monotonic()
    with shard.gate.locked() as job:
        trainers = [member for member in job.members.values() if member.is_trainer]
        slowest = min((member.round for member in trainers), default=0)
        specs = shard.model.specs.values() if shard.initialized else ()
        status = ShardStatus(
            index=shard.place.shard,
            device=shard.device.name,
            initialized=shard.initialized,
            policy=job.policy.to_proto(),
            version=job.version,
            lost=job.lost,
            memory_bytes=shard.budget.used,
            memory_limit_bytes=shard.budget.limit,
            waiting_for=job.waiting_for(),
            trainers=[
                TrainerStatus(
                    name=member.name,
                    round=member.round,
                    staleness=member.round - slowest,
                    seconds_since_seen=now - member.last_seen,
                )
                for member in trainers
            ],
        )
    status.table_rows.update(shard.tables.row_counts())
    status.parameter_bytes = sum(shard.place.size(spec) * spec.dtype.itemsize for spec in specs)
    return status
