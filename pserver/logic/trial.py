"""Phase one of a two-phase round: the gradients arrive and are averaged, but nothing changes."""

from itertools import chain
from typing import Self

from pserver.logic.members import Image
from pserver.logic.round import Mean, Round, Unfinished, Unit
from pserver_proto.lane_pb2 import Verdict
from pserver_proto.model.clipping import exact_sum


class Trial(Round):
    """A Round whose units are settled by keeping their mean. It has a verdict once all of its
    trainers have voted, or once it is discarded. With a verdict, it keeps nobody waiting.

    With an `order`, several units may be parts of one slab. `means` has one Mean for each slab or
    table, which covers all of its parts so far, so that the commit changes it in one go.
    """

    def __init__(
        self, attempt: int = 0, order: tuple[int, ...] = (), verdict: Verdict | None = None
    ) -> None:
        super().__init__()
        self.attempt, self.order, self.verdict = attempt, order, verdict
        self.means: dict[Unit, Mean] = {}
        self.voters: set[str] = set()

    @property
    def is_clean(self) -> bool:
        return self.verdict is not None and self.verdict.kind == Verdict.CLEAN

    @property
    def stands(self) -> bool:
        """Whether it may yet be committed."""
        return self.verdict is None or self.is_clean

    def is_ready(self, unit: Unit) -> bool:
        return self.verdict is None and super().is_ready(unit)

    def is_settled(self, unit: Unit) -> bool:
        return self.verdict is not None or super().is_settled(unit)

    def keep(self, whole: Unit, mean: Mean) -> None:
        if self.verdict is None:
            self.means[whole] = mean

    def offer(self, trainer: str, unit: Unit, gradient: object) -> None:
        if self.verdict is None:
            super().offer(trainer, unit, gradient)

    def count_votes(self) -> None:
        if self.verdict is None and self.done and self.voters.issuperset(self.pushes):
            squares = exact_sum(chain.from_iterable(mean.squares for mean in self.means.values()))
            self.verdict = Verdict(kind=Verdict.CLEAN, squares=squares)

    def discard(self, norm: float | None = None) -> None:
        """`norm` is that with which a trainer has committed the round on other shards."""
        self.verdict, self.means = Verdict(kind=Verdict.REDO, norm=norm, order=self.order), {}
        self._offers.clear()

    def image(self) -> Image:
        """Of a clean one. Its means travel apart."""
        assert self.verdict
        pushes = [
            (trainer, seniority, weight) for (seniority, trainer), weight in self.pushes.values()
        ]
        return self.attempt, self.order, [*self.verdict.squares], pushes, [*self.means]

    @classmethod
    def from_image(cls, image: Image, round: int, unfinished: Unfinished) -> Self | None:
        """None if a mean is missing."""
        attempt, order, squares, pushes, units = image
        means = unfinished.means.get((round, attempt), {})
        if not means.keys() >= {*units}:
            return None
        trial = cls(attempt, tuple(order), Verdict(kind=Verdict.CLEAN, squares=squares))
        for trainer, seniority, weight in pushes:
            trial.enter(trainer, seniority, weight, ())
        trial.sealed, trial.voters = True, set(trial.pushes)
        trial.means = {unit: means[unit] for unit in units}
        return trial
