"""One update of a shard: from one push in an async job, or from one push per trainer."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pserver_proto.lane_pb2 import Push

# What is updated as a whole, such as a slab.
Unit: TypeAlias = Hashable


class Terms(NamedTuple):
    """What a push announces. lane.proto explains the fields."""

    units: Collection[Unit]
    weight: float = 1.0
    max_norm: float | None = None
    norm: float | None = None
    phase: int = Push.PLAIN
    attempt: int = 0
    order: tuple[int, ...] = ()
    local_steps: int = 0
    digest: int = 0


class Windows(NamedTuple):
    """How many rounds were made of local steps, and of how many."""

    rounds: int = 0
    steps: int = 0

    def after(self, round: "Round") -> "Windows":
        steps = round.local_steps
        return Windows(self.rounds + 1, self.steps + steps) if steps else self


class Update(NamedTuple):
    """The gradients for one unit with their weights, from the longest-serving trainer first.

    `total_weight` is the mean's divisor. It also counts trainers that left the unit out.
    """

    gradients: list[tuple[float, Any]]
    total_weight: float
    factor: float = 1.0  # from clipping. It multiplies a mean, but not a plain sum

    def shares(self, *, mean: bool) -> list[tuple[float, Any]]:
        """The gradients that count, each with its factor in the weighted mean or the plain sum."""
        if not mean:
            return [(1.0, gradient) for _, gradient in self.gradients]
        return [(weight / self.total_weight, g) for weight, g in self.gradients if weight]


class Mean(NamedTuple):
    """A unit's update that is kept for later. It shares no memory with any request."""

    apply: Callable[[Update], None]
    update: Update
    squares: list[float]  # see clipping.squares


class Applied(NamedTuple):
    """The units that a round has updated so far, and those of them whose update failed."""

    round: int
    units: set[Unit]
    failed: set[Unit]


class Unfinished(NamedTuple):
    """What a backup knows of the open rounds, beside the images."""

    applied: Mapping[str, Applied]  # by the round's owner
    means: Mapping[tuple[int, int], Mapping[Unit, Mean]]  # of a trial, by its round and attempt


class _Push(NamedTuple):
    rank: tuple[int, str]
    weight: float


class Round:
    """Tracks, for each unit, who still owes a gradient. It never looks into one.

    Gradients wait where they arrived until all are there, so their sum has a fixed order and a
    trainer that dies leaves no part of one behind. Every method may be repeated without harm.
    """

    def __init__(self, *, sealed: bool = False) -> None:
        self.sealed = sealed  # no further trainer can enter
        self.norm: float | None = None  # of the mean gradient over all shards, if it is clipped
        self.factor = 1.0
        self.is_commit = False
        self.local_steps = 0
        self._means: Mapping[Unit, Mean] = {}
        self.failures: dict[Unit, Exception] = {}
        self.applied: set[Unit] = set()  # after a takeover, it starts with the last primary's
        self.pushes: dict[str, _Push] = {}
        self._owing: dict[Unit, set[str]] = {}  # has every unit that is not settled
        self._offers: dict[Unit, dict[str, Any]] = {}  # has every unit that is not yet claimed

    def enter(self, trainer: str, seniority: int, weight: float, units: Iterable[Unit]) -> None:
        self.pushes[trainer] = _Push((seniority, trainer), weight)
        for unit in [u for u in units if u not in self.applied] if self.applied else units:
            self._owing.setdefault(unit, set()).add(trainer)
            self._offers.setdefault(unit, {})

    @property
    def is_closed(self) -> bool:
        """Whether it is too late for a newcomer."""
        return self.sealed or bool(self.applied)

    @property
    def has_gradients(self) -> bool:
        """Whether any push does more than abstain."""
        return bool(self._owing) or any(push.weight for push in self.pushes.values())

    def commit(self, means: Mapping[Unit, Mean]) -> None:
        """Take these in place of gradients. No trainer's death withdraws them."""
        self.sealed = self.is_commit = True
        self._owing, self._means = {unit: set() for unit in means}, means

    def claim_means(self) -> Mapping[Unit, Mean]:
        """The first caller gets them all. It applies and settles each."""
        means, self._means = self._means, {}
        return means

    def owes(self, trainer: str, unit: Unit) -> bool:
        return trainer in self._owing.get(unit, ())

    def owes_any(self, trainer: str) -> bool:
        return any(trainer in owing for owing in self._owing.values())

    def offer(self, trainer: str, unit: Unit, gradient: Any) -> None:
        """The gradient must stay untouched until the unit is settled."""
        if self.owes(trainer, unit):
            self._owing[unit].remove(trainer)
            self._offers[unit][trainer] = gradient

    def is_ready(self, unit: Unit) -> bool:
        return self.sealed and unit in self._offers and not self._owing[unit]

    def claim(self, unit: Unit) -> Update:
        """Take a ready unit's update. The caller applies it, then calls `settle`."""
        offers = self._offers.pop(unit)
        pushes = sorted(self.pushes.values())
        return Update(
            [(weight, offers[trainer]) for (_, trainer), weight in pushes if trainer in offers],
            sum(push.weight for push in pushes),
            self.factor,
        )

    def settle(self, unit: Unit, failure: Exception | None = None) -> None:
        del self._owing[unit]
        self.applied.add(unit)
        if failure:
            self.failures[unit] = failure

    def is_settled(self, unit: Unit) -> bool:
        return self.sealed and unit not in self._owing

    @property
    def done(self) -> bool:
        return self.sealed and not self._owing

    def withdraw(self, trainer: str) -> None:
        """Units that are already claimed keep the trainer's gradient, and the others lose it."""
        self.pushes.pop(trainer, None)
        for unit, offers in list(self._offers.items()):
            offers.pop(trainer, None)
            self._owing[unit].discard(trainer)
            if not offers and not self._owing[unit]:
                del self._offers[unit], self._owing[unit]

    def debtors(self) -> set[str]:
        """Who holds up the first unit that is not settled."""
        return next((set(owing) for owing in self._owing.values() if owing), set())

    def unsettled(self) -> list[Unit]:
        return list(self._owing)
