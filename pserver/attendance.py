"""The RPCs by which trainers join, stay and leave, as calls on a shard's Job."""

import logging
import time

from pserver.logic.members import Applicant, Member, Progress
from pserver.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import EvictedError, InvalidArgumentError
from pserver_proto.limits import MAX_TRAINERS
from pserver_proto.specs import Policy, check_name

log = logging.getLogger(__name__)


class Attendance:
    """One Attend stream. Building it joins, reconnects or resumes the trainer."""

    def __init__(self, shard: Shard, hello: pb.Heartbeat) -> None:
        self._shard = shard
        applicant = _applicant(hello)
        shard.learn_peers(hello.addresses)
        with shard.gate.locked():
            self._member, event = self._admit(applicant, hello)
            self._connection = self._member.connection
        log.info("%r %s", applicant.name, event)

    def _admit(self, applicant: Applicant, hello: pb.Heartbeat) -> tuple[Member, str]:
        job, now = self._shard.gate.job, time.monotonic()
        if not hello.boot:
            return job.join(applicant, now), "joined"
        if hello.boot == self._shard.boot:
            return job.reconnect(applicant.trainer, now), "reconnected"
        if not hello.HasField("seat"):
            raise EvictedError(f"{self._shard.place} restarted while this trainer was joining")
        seat = hello.seat
        self._shard.require_job(seat.job)
        member = job.resume(applicant, seat.round, seat.seniority, _progress(seat), now)
        return member, "returned after this shard's restart"

    def heartbeat(self) -> pb.Attendance:
        member = self._member
        with self._shard.gate.locked() as job:
            member.require_present()
            member.renew(time.monotonic(), job.lease)
            progress = job.progress()
            return pb.Attendance(
                boot=self._shard.boot,
                lease_seconds=job.lease,
                round=member.round,
                seniority=time.time_ns(),
                progress=progress and pb.Progress(**progress._asdict()),
            )

    def end(self) -> None:
        with self._shard.gate.locked():
            self._member.disconnect(self._connection, time.monotonic())


def seat(shard: Shard, request: pb.SeatRequest) -> None:
    with shard.gate.locked() as job:
        member = job.member(request.trainer)
        shard.require_job(request.job)
        job.seat(member, request.round, request.seniority, _progress(request), time.monotonic())


def leave(shard: Shard, request: pb.LeaveRequest) -> None:
    with shard.gate.locked() as job:
        member = job.members.get(request.trainer)
        if member:
            job.drop(member, "it finished" if request.finished else "it left")
    if member and member.is_trainer:
        log.info("%r %s", member.name, "finished" if request.finished else "left")


def _applicant(hello: pb.Heartbeat) -> Applicant:
    if hello.trainers > MAX_TRAINERS:
        raise InvalidArgumentError(
            f"{hello.trainers} trainers are past the limit of {MAX_TRAINERS}"
        )
    return Applicant(
        trainer=check_name(hello.trainer),
        client=check_name(hello.client or hello.trainer),
        name=check_name(hello.name or hello.trainer),
        policy=Policy.from_proto(hello.policy),
        trainers=hello.trainers,
    )


def _progress(seat: pb.SeatRequest) -> Progress | None:
    if not seat.HasField("progress"):
        return None
    return Progress(seat.progress.version, seat.progress.trainers)
