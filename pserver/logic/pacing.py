"""When a push may start, and with whom: the difference between the modes."""

from collections.abc import Callable, Collection
from typing import Protocol

from pserver.logic.members import Image, Member
from pserver.logic.round import Applied, Round, Terms, Unfinished, Windows
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lane_pb2 import Push
from pserver_proto.model.clipping import clip_factor


class Pacing(Protocol):
    """`version` is the job's count of updates. A pacing reads the job's members, and is told of
    every change among them."""

    version: int
    windows: Windows

    def first_round(self, *, votes: bool = True) -> int:
        """The round that a newcomer can push. One that never `votes` can join during phase one."""

    def has_reached(self, round: int) -> bool:
        """Whether the weights are those that a push of `round` builds on."""

    def admits(self, member: Member, terms: Terms) -> bool: ...

    def open(self, member: Member, terms: Terms) -> Round:
        """Start a push of the member's present round. A retry gets the same Round."""

    def repeat(self, round: int, terms: Terms) -> Round:
        """For a push of a round that is over: a Round with nothing to do."""

    def changed(self, member: Member) -> None:
        """The member has joined, moved to a later round, pushed or been dropped."""

    def settled(self, member: Member) -> None:
        """A unit of the member's push has been updated."""

    def laggards(self) -> list[Member]:
        """The members that others wait for."""

    def image(self) -> Image: ...

    def applied(self) -> dict[str, Applied]:
        """Of each open round, by its owner: its trainer, or ALL. No update may be running."""

    def take_over(self, image: Image, unfinished: Unfinished) -> None:
        """Go on with another daemon's rounds, whose trainers will send their pushes again."""


ALL = ""  # the owner of a sync round


def _applied(number: int, round: Round) -> Applied:
    return Applied(number, set(round.applied), set(round.failures))


def _enter(member: Member, round: Round, terms: Terms) -> Round:
    member.open = round
    owed = member.announced = terms.units if member.rest is None else member.rest
    round.enter(member.id, member.seniority, terms.weight, owed)
    round.local_steps = max(round.local_steps, terms.local_steps)
    if terms.norm is not None or terms.weight:
        round.norm, round.factor = terms.norm, clip_factor(terms.max_norm, terms.norm)
    return round


def _complete(member: Member) -> None:
    member.round, member.open, member.rest = member.round + 1, None, None


class Lockstep:
    """Sync: all members share one round at a time, and `version` is its number.

    If all members are at later rounds, it goes on to the first of those, once it `may_skip`.
    """

    windows = Windows()

    def __init__(
        self, members: Collection[Member], version: int, may_skip: Callable[[], bool]
    ) -> None:
        self._members, self._may_skip = members, may_skip
        self._begin(version)

    def _begin(self, version: int) -> None:
        self.version = version
        self._round = Round()
        self._missing = {member for member in self._members if member.round == version}

    def first_round(self, *, votes: bool = True) -> int:
        return self.version + self._round.is_closed

    def has_reached(self, round: int) -> bool:
        return self.version >= round

    def admits(self, member: Member, terms: Terms) -> bool:
        return member.round == self.version

    def open(self, member: Member, terms: Terms) -> Round:
        return member.open or _enter(member, self._round, terms)

    def repeat(self, round: int, terms: Terms) -> Round:
        return Round(sealed=True)

    def changed(self, member: Member) -> None:
        if member.round == self.version and not member.open and not member.dropped:
            self._missing.add(member)
        else:
            self._missing.discard(member)
        self.settled(member)

    def settled(self, member: Member) -> None:
        self._go_on()

    def _go_on(self) -> None:
        if (self._round.pushes or self._round.applied) and not self._missing:
            self._round.sealed = True
        if self._round.done:
            self._end()
        if self._members and not (self._missing or self._round.sealed) and self._may_skip():
            # Other shards ran rounds that never came here, for trainers that have died since.
            self._begin(min(other.round for other in self._members))

    def _end(self) -> None:
        for member in self._members:
            if member.open:
                _complete(member)
        self.windows = self.windows.after(self._round)
        self._begin(self.version + 1)

    def laggards(self) -> list[Member]:
        if not self._round.pushes:
            return []
        debtors = self._round.debtors() if self._round.sealed else ()
        return [m for m in self._members if m in self._missing or m.id in debtors]

    def image(self) -> Image:
        return {"norm": self._round.norm}

    def applied(self) -> dict[str, Applied]:
        return {ALL: _applied(self.version, self._round)}

    def take_over(self, image: Image, unfinished: Unfinished) -> None:
        if (own := unfinished.applied.get(ALL)) and own.round == self.version and own.units:
            self._round.applied, self._round.norm = set(own.units), image["norm"]
        self._go_on()


class Bounded:
    """Ssp and async: each push is a round of its own, and `version` counts them."""

    windows = Windows()

    def __init__(self, members: Collection[Member], version: int, staleness: int | None) -> None:
        self._members = members
        self.version = version
        self._staleness = staleness
        self._slowest: int | None = None  # cached

    def first_round(self, *, votes: bool = True) -> int:
        if self._slowest is None:
            self._slowest = min((m.round for m in self._members if m.is_trainer), default=0)
        return self._slowest

    def has_reached(self, round: int) -> bool:
        return True

    def admits(self, member: Member, terms: Terms | None = None) -> bool:
        return self._staleness is None or member.round - self.first_round() <= self._staleness

    def open(self, member: Member, terms: Terms) -> Round:
        if terms.phase != Push.PLAIN:
            raise InvalidArgumentError("a round in two phases needs a sync job")
        return member.open or _enter(member, Round(sealed=True), terms)

    def repeat(self, round: int, terms: Terms) -> Round:
        return Round(sealed=True)

    def changed(self, member: Member) -> None:
        self._slowest = None
        self.settled(member)

    def settled(self, member: Member) -> None:
        if member.open and member.open.done and not member.dropped:
            self.windows = self.windows.after(member.open)
            _complete(member)
            self.version += 1
            self._slowest = None

    def laggards(self) -> list[Member]:
        trainers = [member for member in self._members if member.is_trainer]
        if all(map(self.admits, trainers)):
            return []
        return [member for member in trainers if member.round == self.first_round()]

    def image(self) -> Image:
        return {}

    def applied(self) -> dict[str, Applied]:
        return {m.id: _applied(m.round, m.open) for m in self._members if m.open}

    def take_over(self, image: Image, unfinished: Unfinished) -> None:
        for member in self._members:
            if (
                (own := unfinished.applied.get(member.id))
                and own.round == member.round
                and own.units
            ):
                member.rest = [unit for unit in member.announced if unit not in own.units]
