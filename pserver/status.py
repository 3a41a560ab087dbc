"""A shard's report on itself."""

import time

from pserver.shard import Shard
from pserver_proto.status_pb2 import ShardStatus, TrainerStatus


def shard_status(shard: Shard) -> ShardStatus:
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
    status.parameter_bytes = sum(shard.place.size(spec) * spec.dtype.itemsize for spec in specs)
    return status
