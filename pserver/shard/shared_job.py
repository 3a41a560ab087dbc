"""A shard's Job, shared between threads: this adds the lock, the clock and the waiting."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVarTuple

from pserver.logic.job import Job, Report
from pserver.logic.members import Applicant, Confirmation, Cursor, Member, Progress
from pserver.logic.round import Round, Unit, Update
from pserver.shard.journal import Journal
from pserver.shard.monitor import Monitor
from pserver_proto.errors import DeadlineError, InvalidArgumentError, PServerError, StateError
from pserver_proto.model.specs import Policy

log = logging.getLogger(__name__)

Ts = TypeVarTuple("Ts")


class OpenPush(NamedTuple):
    member: Member
    round: Round


class SharedJob:
    """The only way to the Job. Callers hand Members back to it, and never change one.

    A member's wait has no deadline here: the trainer leaves at its own, which ends the wait.
    """

    def __init__(self, job: Job, journal: Journal) -> None:
        self.lease, self.stopping = job.lease, False
        self.waiting_seconds = self.updating_seconds = 0.0  # summed over all threads
        self.writes = 0  # changes that no trainer's push made, which no version counts everywhere
        self._job, self._journal, self._monitor = job, journal, Monitor()
        self._lock = self._monitor.lock
        self._updating = self._pauses = 0

    @contextmanager
    def _editing(self) -> Iterator[Job]:
        with self._lock:
            try:
                yield self._job
            finally:
                self._monitor.wake()

    def close(self) -> None:
        self._monitor.close()

    # Reports. The first four take no lock, since every step reads them.

    @property
    def has_model(self) -> bool:
        return self._job.election.finished

    @property
    def initialized(self) -> bool:
        """As clients are told. On shard 0 it follows `has_model`, with the commit."""
        return self._job.election.announced

    @property
    def permanent(self) -> bool:
        """Whether no later initialiser can replace the model."""
        return self._job.election.permanent

    def outcome(self) -> tuple[int, int, int]:
        """The version, the number of trainers, and the updates lost."""
        return self._job.version, self._job.trainer_count, self._job.lost

    def report(self) -> Report:
        with self._lock:
            return self._job.report()

    def wait_for_model(self, timeout: float, newer_than: int = -1) -> bool:
        job = self._job
        with self._lock:
            return self._monitor.wait(
                lambda: self.initialized and job.version > newer_than, timeout
            )

    def is_done(self) -> bool:
        with self._lock:
            return self._job.completion.is_done(time.monotonic())

    # Initialisation

    def elect(self, trainer: str, timeout: float) -> tuple[int, bool]:
        """The trainer's attempt, or 0 if it was not chosen; and whether the job is initialised."""
        with self._editing() as job:
            member, election = job.member(trainer), job.election
            self._monitor.wait(lambda: member.dropped or election.is_open_to(trainer), timeout)
            member.require_present()
            return election.elect(trainer, time.time_ns()), election.announced

    def admit_attempt(self, attempt: int) -> None:
        with self._editing() as job:
            job.election.admit(attempt)

    def has_finished(self, attempt: int) -> bool:
        return self._job.election.has_finished(attempt)

    def finish_init(self, attempt: int, job_id: str, policy: Policy) -> None:
        with self._editing() as job:
            job.finish_init(attempt, job_id, policy)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """No new initialiser is elected meanwhile."""
        with self._lock:
            self._job.election.finishing += 1
        try:
            yield
        finally:
            with self._editing() as job:
                job.election.finishing -= 1

    def commit_init(self) -> None:
        with self._editing() as job:
            job.election.commit()

    def make_permanent(self) -> None:
        with self._editing() as job:
            job.election.permanent = True

    def restore(
        self, job_id: str, policy: Policy, version: int, cursors: Mapping[str, Cursor], lost: int
    ) -> None:
        with self._editing() as job:
            job.restore(job_id, policy, version, cursors, lost)

    # Membership. `join`, `reconnect` and `resume` also give the number of the new connection.

    def join(self, applicant: Applicant) -> tuple[Member, int]:
        with self._editing() as job:
            return (member := job.join(applicant, time.monotonic())), member.connection

    def reconnect(self, trainer: str) -> tuple[Member, int]:
        with self._editing() as job:
            return (member := job.reconnect(trainer, time.monotonic())), member.connection

    def resume(self, applicant: Applicant, last: Confirmation) -> tuple[Member, int]:
        with self._editing() as job:
            return (member := job.resume(applicant, last, time.monotonic())), member.connection

    def renew(self, member: Member) -> tuple[int, Progress | None]:
        """Returns the member's next round, and the job's progress."""
        with self._lock:
            member.require_present()
            member.renew(time.monotonic(), self.lease)
            return member.round, self._job.progress()

    def disconnect(self, member: Member, connection: int) -> None:
        with self._lock:
            member.disconnect(connection, time.monotonic())

    def confirm_round(self, trainer: str, confirmation: Confirmation) -> None:
        with self._editing() as job:
            job.confirm_round(job.member(trainer), confirmation, time.monotonic())

    def add_temporary(self, member_id: str, name: str, seconds: float = math.inf) -> Member:
        with self._editing() as job:
            return job.add_temporary(member_id, name, time.monotonic() + seconds)

    def leave(self, member_id: str, *, finished: bool = False) -> None:
        with self._editing() as job:
            member = job.leave(member_id, finished=finished)
        if member and member.is_trainer:
            log.info("%r %s", member.name, "finished" if finished else "left")

    def drop(self, member: Member, reason: str) -> None:
        with self._editing() as job:
            job.drop(member, reason)

    def tick(self) -> None:
        with self._editing() as job:
            expired = job.tick(time.monotonic())
        for member in expired:
            log.warning("dropped %r: %s", member.name, member.dropped)

    # Pushes and pulls

    def _wait_as(self, member: Member, condition: Callable[[], object]) -> None:
        if not condition():
            started = time.perf_counter()
            self._monitor.wait(lambda: member.dropped or condition())
            self.waiting_seconds += time.perf_counter() - started
        member.require_present()

    def _advance(self, trainer: str, round: int) -> Member:
        self._job.require_initialized()
        member = self._job.member(trainer)
        if round > member.round:
            self._job.advance(member, round)
            self._monitor.wake()
        return member

    def begin_pull(self, trainer: str, round: int) -> Member:
        """Returns once the weights are those that a push of `round` builds on."""
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: self._job.has_reached(round))
            return member

    def begin_push(
        self, trainer: str, round: int, weight: float, units: Iterable[Unit]
    ) -> OpenPush:
        job = self._job
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: job.may_open(member, round) and not self._pauses)
            push = OpenPush(member, job.open(member, round, weight, units))
            self.writes += not member.is_trainer
            self._monitor.wake()
            return push

    def contribute(
        self, push: OpenPush, unit: Unit, gradient: Any, apply: Callable[[Update], None]
    ) -> None:
        """Returns once the unit is updated. The thread that finds it ready runs `apply`."""
        member, round = push
        with self._lock:
            round.offer(member.id, unit, gradient)
            self._wait_as(
                member,
                lambda: round.is_settled(unit) or (round.is_ready(unit) and not self._pauses),
            )
            update = None if round.is_settled(unit) else round.claim(unit)
            self._updating += update is not None
        if update is not None:
            failure, started = None, time.perf_counter()
            try:
                self._journal.apply(apply, update)
            except Exception as error:  # the round's other trainers must hear of it too
                failure = error
            with self._lock:
                self._updating -= 1
                self.updating_seconds += time.perf_counter() - started
                self._job.settle(member, round, unit, failure)
                self._monitor.wake()
        if failure := round.failures.get(unit):
            kind = type(failure) if isinstance(failure, PServerError) else PServerError
            raise kind(f"the update failed: {failure}") from failure

    def await_unit(self, push: OpenPush, unit: Unit) -> None:
        """Returns once the round will not change the unit any more."""
        member, round = push
        with self._lock:
            if round.owes(member.id, unit):
                raise InvalidArgumentError("a push reads a slab before sending its gradient")
            self._wait_as(member, lambda: round.is_settled(unit))

    def end_push(self, push: OpenPush) -> None:
        member, round = push
        with self._lock:
            if not round.done:
                if round.owes_any(member.id):
                    raise InvalidArgumentError("a push ends without a gradient that it announced")
                self._wait_as(member, lambda: round.done)

    def change(self, method: Callable[[*Ts], None], *arguments: *Ts) -> None:
        """Change a slab or table outside any round. Like an update, this waits during a pause."""
        with self._lock:
            self._monitor.wait(lambda: not self._pauses)
            self._updating += 1
            self.writes += method.__name__ != "use"  # a new row's first values can be drawn again
        try:
            self._journal.apply(method, *arguments)
        finally:
            with self._editing():
                self._updating -= 1

    # Checkpoints

    def extend_hold(self, hold: str, round: int) -> None:
        """Let the rounds before `round` run, and hold that one until the hold leaves."""
        with self._editing() as job:
            member = job.members.get(hold)
            if member is None or member.is_trainer:
                raise StateError("the checkpoint's hold on this shard has run out")
            member.expires = math.inf
            job.advance(member, round)

    def await_pushes(self, round: int, pushes: Mapping[str, int], seconds: float) -> None:
        """Wait for the job to reach `round`, and unless it is stopping, each trainer its own."""
        job = self._job
        with self._lock:
            if not self._monitor.wait(
                lambda: (self.stopping or job.has_taken(pushes)) and job.has_reached(round), seconds
            ):
                raise DeadlineError(f"a checkpoint waited too long for {job.waiting_for()}")

    def stop(self) -> None:
        """Acknowledge no push that the final checkpoint could lack on any shard."""
        if self._job.policy.mode != "sync":  # in a sync job, the checkpoint's round ensures that
            self.pause()
        with self._editing():
            self.stopping = True

    def pause(self) -> None:
        """Returns once no update runs. None starts until `unpause`, nor does a push."""
        with self._lock:
            self._pauses += 1
            self._monitor.wait(lambda: not self._updating)

    def unpause(self) -> None:
        with self._editing():
            self._pauses -= 1
