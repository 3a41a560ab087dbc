"""The RPCs by which trainers join, stay and leave, as calls on a shard's Job."""

import logging
import time

from pserver.logic.completion import Completion
from pserver.logic.members import Applicant, Member, Progress
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import EvictedError, InvalidArgumentError
from pserver_proto.limits import MAX_TRAINERS
from pserver_proto.model.specs import Policy, check_name

log = logging.getLogger(__name__)


class MemberStream:
    """One Attend stream."""

    def __init__(self, shard: Shard, member: Member) -> None:
        self._shard, self._member, self._connection = shard, member, member.connection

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


class Membership:
    """A shard's trainers, as they come and go. The gate's lock also guards the roll."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._completion = shard, Completion()

    def admit(self, hello: pb.Heartbeat) -> MemberStream:
        """Join, reconnect or resume the trainer."""
        applicant = _applicant(hello)
        self._shard.peers.learn(hello.addresses)
        with self._shard.gate.locked():
            member, event = self._admit(applicant, hello)
            self._completion.arrive(applicant.client, applicant.trainers)
            stream = MemberStream(self._shard, member)
        log.info("%r %s", applicant.name, event)
        return stream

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
        self._completion.reconvene(now)
        return member, "returned after this shard's restart"

    def seat(self, request: pb.SeatRequest) -> None:
        with self._shard.gate.locked() as job:
            member, now = job.member(request.trainer), time.monotonic()
            self._shard.require_job(request.job)
            if request.HasField("progress") and job.was_restored and job.progress() is None:
                self._completion.reconvene(now)  # other shards have run rounds, and this boot none
            job.seat(member, request.round, request.seniority, _progress(request), now)

    def leave(self, request: pb.LeaveRequest) -> None:
        event = "finished" if request.finished else "left"
        with self._shard.gate.locked() as job:
            member = job.members.get(request.trainer)
            if member is None:
                return
            job.drop(member, f"it {event}")
            if not member.is_trainer:
                return
            self._completion.leave(finished=request.finished, remaining=job.trainer_count)
        log.info("%r %s", member.name, event)

    def are_done(self) -> bool:
        with self._shard.gate.locked():
            return self._completion.is_done(time.monotonic())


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
