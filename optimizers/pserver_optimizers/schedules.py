"""Factors of the learning rate, as functions of a parameter's update count k (from 0)."""

import bisect
import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pserver_optimizers import settings
from pserver_optimizers.settings import Amount, Check, Count, Fraction, Milestones, Real, Steps

__all__ = [
    "CosineDecay",
    "ExponentialDecay",
    "InverseDecay",
    "LinearDecay",
    "MultiStepDecay",
    "PolynomialDecay",
    "Schedule",
    "SigmoidDecay",
    "StepDecay",
    "Warmup",
]


@dataclass(frozen=True)
class Schedule(settings.Settings):
    """The base of all schedules. `schedule(k)` is the factor after k updates."""

    def __call__(self, k: int) -> float:
        raise NotImplementedError


OptionalSchedule = Annotated[
    Schedule | None,
    Check(
        "None or a schedule from pserver_optimizers",
        lambda schedule: schedule,
        lambda schedule: schedule is None or isinstance(schedule, Schedule),
    ),
]


@dataclass(frozen=True)
class StepDecay(Schedule):
    """gamma ** (k // size)"""

    size: Steps
    gamma: Fraction

    def __call__(self, k: int) -> float:
        return self.gamma ** (k // self.size)


@dataclass(frozen=True)
class MultiStepDecay(Schedule):
    """gamma ** (the number of milestones that k has reached)"""

    milestones: Milestones
    gamma: Fraction

    def __call__(self, k: int) -> float:
        return self.gamma ** bisect.bisect_right(self.milestones, k)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """gamma ** k"""

    gamma: Fraction

    def __call__(self, k: int) -> float:
        return self.gamma**k


@dataclass(frozen=True)
class InverseDecay(Schedule):
    """(1 + gamma * k) ** -power"""

    gamma: Amount
    power: Amount

    def __call__(self, k: int) -> float:
        return math.pow(1 + self.gamma * k, -self.power)


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """(1 - k / steps) ** power, which keeps its last value after `steps`."""

    steps: Steps
    power: Amount

    def __call__(self, k: int) -> float:
        return math.pow(max(1 - k / self.steps, 0), self.power)


@dataclass(frozen=True)
class SigmoidDecay(Schedule):
    """1 / (1 + exp(-gamma * (k - size))), which falls if gamma is negative."""

    size: Count
    gamma: Real

    def __call__(self, k: int) -> float:
        return 1 / (1 + math.exp(min(-self.gamma * (k - self.size), 700)))  # exp(710) overflows


@dataclass(frozen=True)
class LinearDecay(Schedule):
    """A straight line from 1 to `floor` over `steps` updates, and `floor` after them."""

    steps: Steps
    _: KW_ONLY
    floor: Fraction = 0.0

    def __call__(self, k: int) -> float:
        return self.floor + (1 - self.floor) * max(1 - k / self.steps, 0)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Half a cosine wave from 1 to `floor` over `steps` updates, and `floor` after them."""

    steps: Steps
    _: KW_ONLY
    floor: Fraction = 0.0

    def __call__(self, k: int) -> float:
        wave = (1 + math.cos(math.pi * min(k / self.steps, 1))) / 2
        return self.floor + (1 - self.floor) * wave


@dataclass(frozen=True)
class Warmup(Schedule):
    """(k + 1) / steps for `steps` updates. After them, `then` starts from its own k = 0."""

    steps: Count
    _: KW_ONLY
    then: OptionalSchedule = None

    def __call__(self, k: int) -> float:
        if k < self.steps:
            return (k + 1) / self.steps
        return self.then(k - self.steps) if self.then else 1.0
