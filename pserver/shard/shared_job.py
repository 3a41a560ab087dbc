"""A Job for many threads: it adds the lock, the clock and the waiting."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pserver.logic.job import Job
from pserver.logic.members import Member
from pserver.logic.round import Round, Unit, Update
from pserver.shard.monitor import Monitor
from pserver_proto.errors import InvalidArgumentError, PServerError

log = logging.getLogger(__name__)


class OpenPush(NamedTuple):
    member: Member
    round: Round


class SharedJob:
    """A member's waits need no deadline here: the trainer leaves at its own, and that ends them."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._monitor = Monitor()
        self._lock = self._monitor.lock
        self.changes = 0  # rises whenever stored values may change
        self.waiting_seconds = self.updating_seconds = 0.0  # summed over all threads
        self._updating = 0
        self._pauses = 0

    @contextmanager
    def locked(self) -> Iterator[Job]:
        """Read or change the job. Waiters are woken afterwards."""
        with self._lock:
            try:
                yield self.job
            finally:
                self._monitor.wake()

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Within `locked`, whose lock is released meanwhile."""
        self._monitor.wake()
        return self._monitor.wait(condition, timeout)

    def close(self) -> None:
        self._monitor.close()

    def tick(self) -> None:
        with self.locked() as job:
            expired = job.tick(time.monotonic())
        for member in expired:
            log.warning("dropped %r: %s", member.name, member.dropped)

    def drop(self, member: Member, reason: str) -> None:
        with self.locked() as job:
            job.drop(member, reason)

    def _wait_as(self, member: Member, condition: Callable[[], object]) -> None:
        if not condition():
            started = time.perf_counter()
            self._monitor.wait(lambda: member.dropped or condition())
            self.waiting_seconds += time.perf_counter() - started
        member.require_present()

    def begin_pull(self, trainer: str, round: int) -> Member:
        """Returns once the weights are those that a push of `round` builds on."""
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: self.job.has_reached(round))
            return member

    def begin_push(
        self, trainer: str, round: int, weight: float, units: Iterable[Unit]
    ) -> OpenPush:
        job = self.job
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: job.may_open(member, round) and not self._pauses)
            push = OpenPush(member, job.open(member, round, weight, units))
            self._monitor.wake()
            return push

    def _advance(self, trainer: str, round: int) -> Member:
        self.job.require_initialized()
        member = self.job.member(trainer)
        if round > member.round:
            self.job.advance(member, round)
            self._monitor.wake()
        return member

    def contribute(
        self, push: OpenPush, unit: Unit, gradient: Any, apply: Callable[[Update], None]
    ) -> None:
        """Returns once the unit is updated. Whoever finds it ready runs `apply`, unlocked."""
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
                apply(update)
            except Exception as error:  # the round's other trainers must hear of it too
                failure = error
            with self._lock:
                self._updating -= 1
                self.changes += 1
                self.updating_seconds += time.perf_counter() - started
                self.job.settle(member, round, unit, failure)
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

    def pause(self) -> None:
        """Returns once no update runs. None starts until `unpause`, nor does a push."""
        with self._lock:
            self._pauses += 1
            self._monitor.wait(lambda: not self._updating)

    def unpause(self) -> None:
        with self.locked():
            self._pauses -= 1

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For a change outside any round, such as set_params. It too waits during a pause."""
        with self._lock:
            self._monitor.wait(lambda: not self._pauses)
            self.job.election.permanent = True
            self._updating += 1
        try:
            yield
        finally:
            with self.locked():
                self._updating -= 1
                self.changes += 1
