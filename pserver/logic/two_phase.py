"""Sync rounds that may run in two phases: a Trial, and then its commit."""

from collections.abc import Mapping
from contextlib import suppress

from pserver.logic.members import Image, Member
from pserver.logic.pacing import ALL, Lockstep
from pserver.logic.round import Mean, Round, Terms, Unfinished, Unit
from pserver.logic.trial import Trial
from pserver_proto.errors import InvalidArgumentError, UnknownNameError
from pserver_proto.lane_pb2 import Push, Verdict
from pserver_proto.model.clipping import clip_factor

_NO_TRIAL = Trial(verdict=Verdict(kind=Verdict.REDO))


class TwoPhase(Lockstep):
    """A trial changes nothing, so a checkpoint holds up only its commit.

    Trainers commit only if every shard has said CLEAN, so one commit decides for all of them. A
    trainer that goes on in any other way has seen REDO somewhere, or a shard has lost its trial.
    Its next push discards the trial here, and so tells those who still wait.
    """

    _trial = _committed = _NO_TRIAL
    _last_norm: tuple[int, float | None] = -1, None  # with its round

    def _end(self) -> None:
        self._last_norm = self.version, self._round.norm
        super()._end()

    def _begin(self, version: int) -> None:
        super()._begin(version)
        self._discard()
        self._trial = self._committed = _NO_TRIAL
        self._max_norms: dict[Member, float | None] = {}

    def first_round(self, *, votes: bool = True) -> int:
        is_closed = votes and self._trial.sealed and self._trial.stands
        return self.version + (self._round.is_closed or is_closed)

    def admits(self, member: Member, terms: Terms) -> bool:
        if terms.phase == Push.COMMIT and self._can_commit(member, terms):
            return all(other.id in self._trial.pushes for other in self._missing)
        return member.round == self.version

    def _can_commit(self, member: Member, terms: Terms) -> bool:
        trial = self._trial
        is_its_round = member.round == self.version and member.id in trial.pushes
        return is_its_round and trial.is_clean and trial.attempt == terms.attempt

    def open(self, member: Member, terms: Terms) -> Round:
        if terms.phase == Push.TRIAL:
            return self._open_trial(member, terms)
        if terms.phase == Push.COMMIT:
            return self._commit(member, terms)
        abstains = not (terms.weight or terms.units or terms.max_norm)
        if not member.open and (not abstains or member.id in self._trial.pushes):
            if not abstains:
                self._require_agreement(member, terms)
            self._discard(terms.norm)
        return super().open(member, terms)

    def _open_trial(self, member: Member, terms: Terms) -> Trial:
        self._require_agreement(member, terms)
        round = self._round
        if round.is_closed or round.has_gradients or round.norm is not None:
            return _ended(Verdict.REDO, round.norm, self._trial.order)
        if terms.attempt > self._trial.attempt:
            self._discard()
            self._trial = Trial(terms.attempt, terms.order)
        trial = self._trial
        if terms.attempt < trial.attempt:
            return _NO_TRIAL
        if trial.verdict is None and member.id not in trial.pushes:
            trial.enter(member.id, member.seniority, terms.weight, terms.units)
            if terms.order != trial.order:  # they would wait for each other for ever
                trial.discard()
        return trial

    def _commit(self, member: Member, terms: Terms) -> Round:
        round, trial = self._round, self._trial
        if self._can_commit(member, terms):
            round.norm, round.factor = terms.norm, clip_factor(terms.max_norm, terms.norm)
            self._begin_commit(trial.means)
            self._committed = trial
        return round if round.is_commit else _NO_TRIAL

    def _begin_commit(self, means: Mapping[Unit, Mean]) -> None:
        self._round.commit(means)
        for voter in self._missing:
            voter.open = self._round
        self._missing, self._trial = set(), _NO_TRIAL

    def repeat(self, round: int, terms: Terms) -> Round:
        if terms.phase != Push.TRIAL:
            return super().repeat(round, terms)
        last, norm = self._last_norm
        if last == round and (norm is not None or terms.max_norm is None):
            return _ended(Verdict.REDO, norm)
        return _ended(Verdict.ABSENT)

    def _require_agreement(self, member: Member, terms: Terms) -> None:
        for other, max_norm in self._max_norms.items():
            if other is not member and not other.dropped:
                if max_norm != terms.max_norm:
                    raise InvalidArgumentError(
                        f"{member.name} has max_grad_norm={terms.max_norm}, but {other.name} has "
                        f"{max_norm} in the same round; give all trainers the same"
                    )
                break
        self._max_norms[member] = terms.max_norm

    def _discard(self, norm: float | None = None) -> None:
        if self._trial.stands:
            self._trial.discard(norm)

    def changed(self, member: Member) -> None:
        trial = self._trial
        super().changed(member)
        if trial is self._trial and member.id in trial.pushes and member not in self._missing:
            remain = any(other.id in trial.pushes for other in self._missing)
            if member.id not in trial.voters or not remain:
                self._discard()

    def settled(self, member: Member) -> None:
        trial = self._trial
        if trial.verdict is None:
            trial.sealed = trial.sealed or not self._awaited_by_trial()
            trial.count_votes()
        super().settled(member)

    def _awaited_by_trial(self) -> list[Member]:
        return [m for m in self._missing if m.is_trainer and m.id not in self._trial.pushes]

    def laggards(self) -> list[Member]:
        trial = self._trial
        if not trial.stands:
            return super().laggards()
        if trial.is_clean:
            return [member for member in self._missing if member.id not in trial.pushes]
        if not trial.sealed:
            return self._awaited_by_trial()
        late = trial.debtors() or trial.pushes.keys() - trial.voters
        return [member for member in self._members if member.id in late]

    def image(self) -> Image:
        """A trial is in it once it is clean. Until then, its trainers can only repeat it."""
        trial = self._committed if self._round.is_commit else self._trial
        own = {"last_norm": self._last_norm, "trial": trial.image() if trial.is_clean else None}
        return (
            super().image()
            | own
            | {"factor": self._round.factor if self._round.is_commit else None}
        )

    def take_over(self, image: Image, unfinished: Unfinished) -> None:
        """It ends a commit that has begun. A backup that came during a trial lacks some means."""
        self._last_norm = tuple(image["last_norm"])
        trial = image["trial"] and Trial.from_image(image["trial"], self.version, unfinished)
        if trial and image["factor"] is not None:
            own = unfinished.applied.get(ALL)
            done = own.units if own and own.round == self.version else ()
            for unit, mean in trial.means.items():
                if unit not in done:
                    with suppress(UnknownNameError):  # its table was dropped after the trial
                        mean.apply(mean.update._replace(factor=image["factor"]))
            self._round.norm = image["norm"]
            self._begin_commit({})
            self._go_on()
        else:
            self._trial = trial or _NO_TRIAL
            super().take_over(image, unfinished)


def _ended(kind: "Verdict.Kind", norm: float | None = None, order: tuple[int, ...] = ()) -> Trial:
    return Trial(verdict=Verdict(kind=kind, norm=norm, order=order))
