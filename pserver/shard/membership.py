"""The Attend and Seat RPCs, as calls on a shard's job."""

import logging
import time

from pserver.logic.members import Applicant, Confirmation, Progress
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import EvictedError, InvalidArgumentError
from pserver_proto.limits import MAX_TRAINERS
from pserver_proto.model.specs import Policy, check_name

log = logging.getLogger(__name__)


class MemberStream:
    """One Attend stream. Its first message makes the trainer join, reconnect or resume."""

    def __init__(self, shard: Shard, hello: pb.Heartbeat) -> None:
        self._shard, job, applicant = shard, shard.job, _applicant(hello)
        shard.peers.learn(hello.addresses)
        if not hello.boot:
            admitted, event = job.join(applicant), "joined"
        elif shard.continues(hello.boot):
            admitted, event = job.reconnect(applicant.trainer), "reconnected"
        elif hello.HasField("seat"):
            admitted = job.resume(applicant, read_confirmation(hello.seat))
            event = "returned after this shard's restart"
        else:
            raise EvictedError(f"{shard.place} restarted while this trainer was joining")
        self._member, self._connection = admitted
        log.info("%r %s", applicant.name, event)

    def heartbeat(self) -> pb.Attendance:
        self._shard.require_open()
        round, progress = self._shard.job.renew(self._member)
        return pb.Attendance(
            boot=self._shard.boot_id,
            lease_seconds=self._shard.job.lease,
            round=round,
            seniority=time.time_ns(),
            progress=progress and pb.Progress(**progress._asdict()),
        )

    def end(self) -> None:
        self._shard.job.disconnect(self._member, self._connection)


def _applicant(hello: pb.Heartbeat) -> Applicant:
    if hello.trainers > MAX_TRAINERS:
        raise InvalidArgumentError(f"trainers={hello.trainers} is past the limit of {MAX_TRAINERS}")
    return Applicant(
        trainer=check_name(hello.trainer),
        client=check_name(hello.client or hello.trainer),
        name=check_name(hello.name or hello.trainer),
        policy=Policy.from_proto(hello.policy),
        trainers=hello.trainers,
        rank=hello.rank if hello.HasField("rank") else None,
    )


def read_confirmation(seat: pb.SeatRequest) -> Confirmation:
    started = seat.HasField("progress")
    progress = Progress(seat.progress.version, seat.progress.trainers) if started else None
    return Confirmation(seat.job, seat.round, seat.seniority, progress)
