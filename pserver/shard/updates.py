"""How threads take part in a Job's rounds, and change the model between checkpoints."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from pserver.logic.job import Job
from pserver.logic.members import Member
from pserver.logic.round import Mean, Round, Terms, Unit, Update
from pserver.logic.trial import Trial
from pserver.shard.journal import Journal, Origin
from pserver.shard.monitor import Monitor
from pserver_proto.errors import InvalidArgumentError, PServerError
from pserver_proto.lane_pb2 import Verdict

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Apply = Callable[..., None]  # a method that takes an Update for each of its units

# Changes that a restored shard would make again: rows with their first values, expiry, and what
# a load or a resize sets aside.
_REPEATABLE = ("use", "trim", "begin_rows", "add_rows", "begin_move")


class OpenPush(NamedTuple):
    member: Member
    round: Round


class Updates:
    """The part of SharedJob that every step uses.

    A member's wait has no deadline here: the trainer leaves at its own, which ends the wait.
    """

    def __init__(self, job: Job, journal: Journal) -> None:
        self.waiting_seconds = self.updating_seconds = 0.0  # summed over all threads
        self.writes = 0  # changes that no trainer's push made, which no version counts everywhere
        self.edits = 0  # grows whenever the Job may have changed, but for its queues
        self.on_mean: Callable[[tuple[int, int], Unit, Mean, Mean | None], None] | None = None
        """Gets a trial's round and attempt, a unit, its Mean, and the Mean that this extends."""
        self._job, self._journal, self._monitor = job, journal, Monitor()
        self._lock = self._monitor.lock
        self._updating = self._pauses = 0
        self._averaging: set[Unit] = set()  # a discarded trial may still write to its one buffer

    @contextmanager
    def _editing(self) -> Iterator[Job]:
        with self._lock:
            try:
                yield self._job
            finally:
                self._note_edit()

    def _note_edit(self) -> None:
        self.edits += 1
        self._monitor.wake()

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
            self._note_edit()
        return member

    def begin_pull(self, trainer: str, round: int) -> Member:
        """Returns once the weights are those that a push of `round` builds on."""
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: self._job.has_reached(round))
            return member

    def begin_edit(self, trainer: str, round: int) -> Member:
        """`begin_pull` with Header.edits."""
        member = self.begin_pull(trainer, round)
        with self._lock:
            self._wait_as(member, lambda: self._job.have_all_read(round))
            return member

    def begin_push(self, trainer: str, round: int, terms: Terms) -> OpenPush:
        """The first commit of a round returns once it has applied all of the round's means."""
        job = self._job
        with self._lock:
            member = self._advance(trainer, round)
            self._wait_as(member, lambda: job.may_open(member, round, terms) and not self._pauses)
            push = OpenPush(member, job.open(member, round, terms))
            member.reading, means = round, push.round.claim_means()
            self._updating += len(means)
            self.writes += not member.is_trainer
            self._note_edit()
        for unit, mean in means.items():
            self._apply(push, (unit,), mean.apply, mean.update._replace(factor=push.round.factor))
        return push

    def contribute(self, push: OpenPush, unit: Unit, gradient: Any, apply: Apply) -> None:
        """Returns once the unit is updated. The thread that finds it ready runs `apply`."""
        with self._lock:
            update = self._claim(push, unit, gradient, lambda: not self._pauses)
            self._updating += update is not None
        if update is not None:
            self._apply(push, (unit,), apply, update)
        _raise_failure(push.round.failures.get(unit))

    def offer(self, push: OpenPush, gradients: Mapping[Unit, Any]) -> None:
        """Offer several gradients at once. Each still needs a call that contributes it."""
        member, round = push
        with self._lock:
            for unit, gradient in gradients.items():
                round.offer(member.id, unit, gradient)

    def contribute_offered(
        self, push: OpenPush, units: list[Unit], apply_to: Callable[[list[Unit]], Apply]
    ) -> None:
        """`contribute` for units in the push's order. Those that are ready at once make one change,
        by the method that `apply_to` gives for them."""
        round, pending = push.round, units
        while pending:
            with self._lock:
                self._await_turn(push, pending[0], lambda: not self._pauses)
                ready = [] if self._pauses else [*filter(round.is_ready, pending)]
                updates = [*map(round.claim, ready)]
                self._updating += len(ready)
            if ready:
                self._apply(push, ready, apply_to(ready), *updates)
            with self._lock:
                pending = [*filterfalse(round.is_settled, pending)]
        for unit in units if round.failures else ():
            _raise_failure(round.failures.get(unit))

    def contribute_to_trial(
        self,
        push: OpenPush,
        unit: Unit,
        whole: Unit,
        gradient: Any,
        average: Callable[[Update, Mean | None], Mean],
    ) -> None:
        """Like `contribute`. It also returns if the trial is discarded.

        `unit` is all or a part of `whole`, and `average` also gets the Mean of its earlier parts.
        """
        member, trial = push
        assert isinstance(trial, Trial)
        with self._lock:
            update = self._claim(push, unit, gradient, lambda: whole not in self._averaging)
            if update is not None:
                self._averaging.add(whole)
            else:  # if the trial was discarded, a thread may still be echoing into the gradient
                self._wait_as(member, lambda: whole not in self._averaging)
        if update is not None:
            earlier = trial.means.get(whole)
            mean, failure, seconds = _attempt(average, update, earlier)
            if mean and self.on_mean:
                self.on_mean((member.round, trial.attempt), whole, mean, earlier)
            with self._editing() as job:
                self._averaging.remove(whole)
                self.updating_seconds += seconds
                if mean:
                    trial.keep(whole, mean)
                job.settle(member, trial, (unit,), failure)
        _raise_failure(trial.failures.get(unit))

    def _claim(
        self, push: OpenPush, unit: Unit, gradient: Any, may_start: Callable[[], bool]
    ) -> Update | None:
        """Offer the gradient and wait. None means that the unit has been settled."""
        member, round = push
        round.offer(member.id, unit, gradient)
        self._await_turn(push, unit, may_start)
        return None if round.is_settled(unit) else round.claim(unit)

    def _await_turn(self, push: OpenPush, unit: Unit, may_start: Callable[[], bool]) -> None:
        member, round = push
        self._wait_as(
            member, lambda: round.is_settled(unit) or (round.is_ready(unit) and may_start())
        )

    def _apply(self, push: OpenPush, units: Sequence[Unit], apply: Apply, *updates: Update) -> None:
        change = self._journal.apply
        if self._journal.readers:
            origin = Origin(self._job.owner_of_round(push.member), push.member.round, units)
            change = partial(change, origin=origin)
        _, failure, seconds = _attempt(change, apply, *updates)
        with self._lock:
            self._updating -= len(units)
            self.updating_seconds += seconds
            self._job.settle(*push, units, failure)
            self._monitor.wake()

    def await_unit(self, push: OpenPush, unit: Unit) -> None:
        """Returns once the round will not change the unit any more."""
        member, round = push
        with self._lock:
            if round.owes(member.id, unit) and not round.is_settled(unit):
                raise InvalidArgumentError("a push reads a slab before sending its gradient")
            self._wait_as(member, lambda: round.is_settled(unit))

    def end_push(self, push: OpenPush) -> Verdict | None:
        """Returns once the round is over. For a trial, it votes and returns the verdict."""
        member, round = push
        with self._lock:
            if isinstance(round, Trial):
                return self._vote(member, round)
            member.reading = None
            self._note_edit()
            if not round.done:
                _require_all_sent(member, round)
                self._wait_as(member, lambda: round.done)
                self.edits += 1
        if round.is_commit:
            _raise_failure(next(iter(round.failures.values()), None))
        return None

    def _vote(self, member: Member, trial: Trial) -> Verdict | None:
        if trial.verdict is None:
            member.require_present()
            _require_all_sent(member, trial)
            _raise_failure(next(iter(trial.failures.values()), None))
            self._job.vote(member, trial)
            self._monitor.wake()
        self._wait_as(member, lambda: trial.verdict is not None)
        self.edits += 1
        return trial.verdict

    def is_first_editor(self, member: Member, target: Hashable) -> bool:
        """See Header.edits. `target` goes into an image, so it must not nest tuples."""
        with self._editing() as job:
            return job.first_with(target, member) is member

    def change(self, method: Callable[[*Ts], object], *arguments: *Ts) -> None:
        """Change a slab or table outside any round. Like an update, this waits during a pause."""
        with self._lock:
            self._monitor.wait(lambda: not self._pauses)
            self._updating += 1
            self.writes += method.__name__ not in _REPEATABLE
        try:
            self._journal.apply(method, *arguments)
        finally:
            with self._lock:
                self._updating -= 1
                self._monitor.wake()

    def pause(self) -> None:
        """Returns once no update runs. None starts until `unpause`, nor does a push."""
        with self._lock:
            self._pauses += 1
            self._monitor.wait(lambda: not self._updating)

    def unpause(self) -> None:
        with self._editing():
            self._pauses -= 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.unpause()


def _attempt(
    function: Callable[[*Ts], T], *arguments: *Ts
) -> tuple[T | None, Exception | None, float]:
    """Its result or its error, which the round's other trainers must hear of too, and its time."""
    result, failure, started = None, None, time.perf_counter()
    try:
        result = function(*arguments)
    except Exception as error:
        failure = error
    return result, failure, time.perf_counter() - started


def _raise_failure(failure: Exception | None) -> None:
    if failure:
        kind = type(failure) if isinstance(failure, PServerError) else PServerError
        raise kind(f"the update failed: {failure}") from failure


def _require_all_sent(member: Member, round: Round) -> None:
    if round.owes_any(member.id):
        raise InvalidArgumentError("a push ends without a gradient that it announced")
