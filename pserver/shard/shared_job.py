"""A shard's Job, shared between threads: this adds the lock, the clock and the waiting."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from pserver.logic.job import Job, Report
from pserver.logic.members import Applicant, Confirmation, Cursor, Image, Member, Progress
from pserver.logic.round import Applied, Unfinished, Windows
from pserver.shard.journal import Journal
from pserver.shard.sharing import Sharing
from pserver_proto.errors import DeadlineError, StateError, UnavailableError
from pserver_proto.model.specs import Policy

log = logging.getLogger(__name__)

_HOLDER, _RESIZER = "a checkpoint", "a resize"


class SharedJob(Sharing):
    """The only way to the Job. Callers hand Members back to it, and never change one."""

    def __init__(self, job: Job, journal: Journal) -> None:
        super().__init__(job, journal)
        self.lease, self.stopping = job.lease, False
        self.is_frozen = False
        self._successor: SharedJob | None = None

    def close(self) -> None:
        self._monitor.close()

    # Reports. The first five take no lock, since steps read them.

    @property
    def id(self) -> str:
        return self._job.id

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

    def elect(self, trainer: str, timeout: float, *, awaits_rank_0: bool) -> tuple[int, bool, int]:
        """The trainer's attempt, or 0 if it was not chosen; whether the job is initialised; and
        the rank of whoever was chosen."""
        with self._editing() as job:
            member, election = job.member(trainer), job.election

            def is_open() -> bool:
                may_lead = job.may_lead(member, awaits_rank_0=awaits_rank_0)
                return election.is_open_to(trainer, may_lead=may_lead)

            self._monitor.wait(lambda: member.dropped or is_open(), timeout)
            member.require_present()
            attempt = election.elect(trainer, time.time_ns(), member.rank or 0) if is_open() else 0
            return attempt, election.announced, election.rank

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
        self,
        job_id: str,
        policy: Policy,
        version: int,
        cursors: Mapping[str, Cursor],
        lost: int,
        windows: Windows,
    ) -> None:
        with self._editing() as job:
            job.restore(job_id, policy, version, cursors, lost, windows)

    # Membership. `join`, `reconnect` and `resume` also give the number of the new connection.

    @contextmanager
    def _admitting(self) -> Iterator[Job]:
        with self._editing() as job:
            if self.is_frozen:
                raise UnavailableError("the job is being resized")
            yield job

    def join(self, applicant: Applicant) -> tuple[Member, int]:
        with self._admitting() as job:
            return (member := job.join(applicant, time.monotonic())), member.connection

    def reconnect(self, trainer: str) -> tuple[Member, int]:
        with self._editing() as job:
            return (member := job.reconnect(trainer, time.monotonic())), member.connection

    def resume(self, applicant: Applicant, last: Confirmation) -> tuple[Member, int]:
        with self._admitting() as job:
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
        with self._admitting() as job:
            job.confirm_round(job.member(trainer), confirmation, time.monotonic())

    def add_temporary(self, member_id: str, name: str, seconds: float = math.inf) -> Member:
        with self._editing() as job:
            return job.add_temporary(member_id, name, time.monotonic() + seconds)

    def leave(self, member_id: str, *, finished: bool = False) -> None:
        with self._editing() as job:
            member, successor = job.leave(member_id, finished=finished), self._successor
        if successor:
            successor.leave(member_id, finished=finished)
        elif member and member.is_trainer:
            log.info("%r %s", member.name, "finished" if finished else "left")

    def drop(self, member: Member, reason: str) -> None:
        with self._editing() as job:
            job.drop(member, reason)

    def tick(self) -> None:
        with self._editing() as job:
            expired = job.tick(time.monotonic())
        for member in expired:
            log.warning("dropped %r: %s", member.name, member.dropped)

    # Backups

    def images(self, since: int | None) -> tuple[int, dict[str, Image] | None, dict[str, Image]]:
        """The count of edits; the Job's images, if that count is no longer `since`; and those of
        the queues that have changed since the last call. With None, there are all of them."""
        job = self._job
        with self._lock:
            is_new = self.edits != since or job.queues.changed
            queues = job.queues.images(everything=since is None) if is_new else {}
            return self.edits, job.images() if is_new else None, queues

    def applied(self) -> dict[str, Applied]:
        with self._lock:
            return self._job.applied()

    def take_over(self, images: Mapping[str, Image], unfinished: Unfinished) -> None:
        with self._editing() as job:
            job.take_over(images, unfinished, time.monotonic())

    # Resizes

    def hold_for_resize(self, hold: str) -> tuple[int, dict[str, int]]:
        """Start no round and no push. Returns the next round, and `Job.limit_pushes`."""
        with self._editing() as job:
            return job.add_temporary(hold, _RESIZER, math.inf).round, job.limit_pushes()

    def drain(self, hold: str, round: int, limits: Mapping[str, int], seconds: float) -> None:
        """Returns once what any shard had begun at its hold has ended here too."""
        self.extend_hold(hold, round)
        with self._editing() as job:
            if job.limits is not None:
                job.limits = dict(limits)
            self._monitor.wake()
            if not self._monitor.wait(
                lambda: hold not in job.members or job.is_drained(round), seconds
            ):
                raise DeadlineError(f"it waited too long for {job.waiting_for()}")

    def release_resize(self, hold: str) -> None:
        with self._editing() as job:
            job.limits = None
            job.leave(hold, finished=False)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """`paused`, and no trainer joins."""
        with self.paused():
            self.is_frozen = True
            try:
                yield
            finally:
                self.is_frozen = False

    def current_images(self) -> dict[str, Image]:
        """Without those of the queues."""
        with self._lock:
            return self._job.images()

    def pass_on(
        self, successor: "SharedJob", convert: Callable[[dict[str, Image]], Mapping[str, Image]]
    ) -> None:
        """Have a new job go on from this one's images. It also hears of who leaves later."""
        with self._lock:
            images = self._job.images() | self._job.queues.images(everything=True)
            successor.take_over(convert(images), Unfinished({}, {}))
            successor.tick()  # so that the time until it serves costs no member its lease
            self._successor = successor

    # Checkpoints

    def hold(self, hold: str) -> Member:
        """Keep the next round from starting, for a lease."""
        return self.add_temporary(hold, _HOLDER, self.lease)

    def release_holds(self) -> None:
        with self._editing() as job:
            for member in [
                m for m in job.members.values() if m.name == _HOLDER and not m.is_trainer
            ]:
                job.drop(member, "its shard has failed")

    def extend_hold(self, hold: str, round: int) -> None:
        """Let the rounds before `round` run, and hold that one until the hold leaves."""
        with self._editing() as job:
            member = job.members.get(hold)
            if member is None or member.is_trainer:
                raise StateError("the hold on this shard has run out")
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
