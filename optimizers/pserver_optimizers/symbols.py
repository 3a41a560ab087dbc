"""Symbolic scalars. Calling a rule on them records a Program, which each device compiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

Operand: TypeAlias = "Scalar | float"


def _operator(name: str, *, swapped: bool = False) -> Callable[["Scalar", Operand], "Scalar"]:
    return lambda a, b: Scalar(name, b, a) if swapped else Scalar(name, a, b)


class Scalar:
    """One value of a weight, a gradient or a state, or an expression of such values."""

    def __init__(self, operation: str, *operands: Operand, value: float = 0) -> None:
        self.operation, self.value = operation, value
        self.operands: list[Scalar] = [
            x if isinstance(x, Scalar) else Scalar("literal", value=float(x)) for x in operands
        ]

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __gt__, __lt__ = _operator("greater"), _operator("greater", swapped=True)

    def __neg__(self) -> "Scalar":
        return Scalar("neg", self)

    def __abs__(self) -> "Scalar":
        return Scalar("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value; use where()")


class Names:
    """Scalars as attributes: a rule's state, or its coefficients."""

    def __init__(self, scalars: dict[str, Scalar]) -> None:
        vars(self).update(scalars)

    def __getattr__(self, name: str) -> Scalar:
        raise AttributeError(f"the rule uses {name}, which is not among {list(vars(self))}")

    def __setattr__(self, name: str, value: Scalar) -> None:
        getattr(self, name)
        vars(self)[name] = value


def sqrt(x: Scalar) -> Scalar:
    return Scalar("sqrt", x)


def where(condition: Scalar, yes: Operand, no: Operand) -> Scalar:
    return Scalar("where", condition, yes, no)


def is_zero(x: Scalar) -> Scalar:
    return Scalar("equal", x, 0)


def is_blank(x: Scalar) -> Scalar:
    """Whether no bit of x is set, as in new memory. That is true of 0.0, but not of -0.0."""
    return Scalar("blank", x)


def maximum(a: Scalar, b: Operand) -> Scalar:
    return where(a < b, b, a)


def sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, 0))


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...]  # the numbers of earlier steps
    value: float  # of a "literal"; for an "array" or a "coefficient", its number


@dataclass(frozen=True, eq=False)
class Program:
    """What one update does to one value. Compared by identity, since each is traced once."""

    states: tuple[str, ...]  # array 0 is the weights, and these follow
    coefficients: int  # the first one scales the gradient. With `fits`, the last is the limit
    steps: tuple[Step, ...]
    weight: int  # the step that gives the new weight
    stores: dict[int, int]  # array -> step, for the arrays that change
    fits: int | None  # the step that is false if the weight reaches the limit or state overflows

    @cached_property
    def preview(self) -> "Program":
        """The same arithmetic, which stores nothing. Only its echo tells the new weight."""
        return replace(self, stores={}, fits=None)

    @property
    def touched(self) -> list[int]:
        """The arrays that it loads or stores."""
        loaded = {int(step.value) for step in self.steps if step.operation == "array"}
        return sorted(loaded | self.stores.keys())


# (weight, gradient, state, coefficients) -> the new weight. It assigns to the state's attributes.
Rule = Callable[[Scalar, Scalar, Names, Names], Scalar]


def trace(
    rule: Rule,
    states: tuple[str, ...] = (),
    coefficients: Iterable[str] = (),
    *,
    checked: bool = True,
) -> Program:
    before = [Scalar("array", value=number) for number in range(1 + len(states))]
    state = Names(dict(zip(states, before[1:], strict=True)))
    named = {name: Scalar("coefficient", value=n) for n, name in enumerate(coefficients, 1)}
    gradient = Scalar("coefficient", value=0) * Scalar("gradient")
    weight = rule(before[0], gradient, state, Names(named))

    steps: list[Step] = []
    numbers: dict[Scalar, int] = {}

    def number(x: Scalar) -> int:
        if x not in numbers:
            step = Step(x.operation, tuple(map(number, x.operands)), x.value)
            numbers[x] = len(steps)
            steps.append(step)
        return numbers[x]

    after = [weight, *(getattr(state, name) for name in states)]
    stores = {array: number(x) for array, x in enumerate(after) if x is not before[array]}
    result = number(weight)
    limit = Scalar("coefficient", value=1 + len(named))
    changed = [after[array] for array in stores if array]
    fits = number(_fits(weight, changed, limit)) if checked else None
    return Program(states, 1 + len(named) + checked, tuple(steps), result, stores, fits)


def _fits(weight: Scalar, states: list[Scalar], limit: Scalar) -> Scalar:
    """One comparison for all. It may also be false for finite states whose sum is not."""
    if not states:
        return abs(weight) < limit
    total = sum(states[1:], states[0])
    return abs(weight) < limit + (total - total)  # infinity minus itself is NaN
