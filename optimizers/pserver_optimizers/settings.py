"""Settings that check themselves. A field's annotation says what it may hold."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np


class Check(NamedTuple):
    wanted: str  # completes "... must be"
    convert: Callable[[Any], Any]  # to a plain, hashable value; may raise TypeError or ValueError
    holds: Callable[[Any], bool] = lambda _: True

    def apply(self, owner: object, name: str, value: object) -> Any:
        try:
            if self.holds(plain := self.convert(value)):
                return plain
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"{type(owner).__name__}'s {name} must be {self.wanted}, not {value!r}")


def _real(value: Any) -> float:
    if isinstance(value, str | bytes | bool | complex) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _whole(value: Any) -> int:
    if isinstance(value, bool):
        raise ValueError
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError
    return bool(value)


BETA = Check("a number in [0, 1)", _real, lambda x: 0 <= x < 1)

Real = Annotated[float, Check("a finite number", _real)]
Amount = Annotated[float, Check("a finite number from 0", _real, lambda x: x >= 0)]
Fraction = Annotated[float, Check("a number in [0, 1]", _real, lambda x: 0 <= x <= 1)]
Steps = Annotated[int, Check("a whole number from 1", _whole, lambda n: 1 <= n < 1 << 63)]
Count = Annotated[int, Check("a whole number from 0", _whole, lambda n: 0 <= n < 1 << 63)]
Flag = Annotated[bool, Check("True or False", _flag)]
Penalty = Annotated[str, Check('"l2" or "l1"', str.lower, lambda name: name in ("l2", "l1"))]
Betas = Annotated[
    tuple[float, float],
    Check(
        "two numbers in [0, 1)",
        lambda pair: tuple(map(_real, pair)),
        lambda pair: len(pair) == 2 and all(map(BETA.holds, pair)),
    ),
]
Milestones = Annotated[
    tuple[int, ...],
    Check(
        "whole numbers from 0",
        lambda counts: tuple(sorted(map(_whole, counts))),
        lambda counts: all(0 <= count < 1 << 63 for count in counts),
    ),
]


@functools.cache
def _checks_of(kind: type) -> dict[str, Check]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name].__metadata__[0] for field in dataclasses.fields(kind)}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Immutable, equal by value, and valid once built."""

    @property
    def _checks(self) -> dict[str, Check]:
        kind: type = type(self)
        return _checks_of(kind)

    def __post_init__(self) -> None:
        for name, check in self._checks.items():
            object.__setattr__(self, name, check.apply(self, name, getattr(self, name)))
