"""What all optimizers share: how a rule is declared, and how a push replaces its settings."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from pserver_optimizers.schedules import OptionalSchedule
from pserver_optimizers.settings import BETA, Amount, Flag, Penalty, Settings
from pserver_optimizers.symbols import Names, Program, Scalar, sign, trace

_BETAS = ("beta1", "beta2")
_programs: dict[tuple[object, ...], Program] = {}


@dataclass(frozen=True)
class Optimizer(Settings):
    """An update rule with its settings. Immutable, equal by value, and valid once built.

    Subclasses define `state_names`, `coefficients` and `rule`. Only the settings are public; the
    methods and properties are for the server's use.
    """

    averages: ClassVar[bool] = True

    @property
    def state_names(self) -> tuple[str, ...]:
        """The names of the state arrays. They must not depend on settings that a push replaces."""
        return ()

    @cached_property
    def row_states(self) -> tuple[str, ...]:
        """Those that this rule uses, in the order of a table's row. A push may bring momentum at
        any time, so its buffer comes last."""
        names, touched = self.state_names, self.program.touched
        used = [name for array, name in enumerate(names, 1) if array in touched]
        return tuple(sorted(used, key=lambda name: name == "momentum_buffer"))

    def initial_value(self, state_name: str) -> float:
        return 0.0

    def imported_state(self, state_name: str, values: NDArray[Any]) -> NDArray[Any]:
        """What to store for a parameter's whole state array that comes from a user."""
        return values

    def coefficients(self, count: int) -> dict[str, float]:
        """The numbers that `rule` needs after `count` updates, always in the same order."""
        return {}

    def row_coefficients(self, count: int) -> dict[str, float]:
        return self.coefficients(count)

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        """Assign the new state, and return the new weight.

        It runs once, on symbols. So it takes numbers only from `c`, the coefficients, and branches
        only on flags, on strings and on whether `momentum` is 0.
        """
        raise NotImplementedError

    def accepts(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind not in "iub"

    @cached_property
    def program(self) -> Program:
        switches = [value for value in self._settings().values() if isinstance(value, bool | str)]
        key = (type(self), bool(getattr(self, "momentum", 0)), *switches)
        if key not in _programs:
            _programs.setdefault(key, trace(self.rule, self.state_names, self.coefficients(0)))
        return _programs[key]

    @property
    def variants(self) -> tuple[Self, ...]:
        """One for each program that a push can choose by replacing settings."""
        if not hasattr(self, "momentum"):
            return (self,)
        return tuple(self.for_push(None, (("momentum", value),)) for value in (0, 1))

    @cached_property
    def programs(self) -> tuple[Program, ...]:
        return tuple(variant.program for variant in self.variants)

    def for_push(self, lr: float | None, settings: tuple[tuple[str, float], ...]) -> Self:
        """A copy with numeric settings replaced. A rule with no rate ignores `lr`.

        As in a torch parameter group, each setting is checked alone, not against the others.
        """
        values, checks = self._settings(), self._checks
        if lr is not None and "lr" in values:
            settings = (("lr", lr), *settings)
        for name, value in settings:
            if type(values.get(name)) is float:
                values[name] = checks[name].apply(self, name, value)
            elif name in _BETAS and "betas" in values:
                betas = list(values["betas"])
                betas[_BETAS.index(name)] = BETA.apply(self, name, value)
                values["betas"] = tuple(betas)
            else:
                known = [known for known in values if type(values[known]) is float]
                known += _BETAS if "betas" in values else ()
                raise ValueError(
                    f"{type(self).__name__} has no numeric setting {name!r}; "
                    f"it has {', '.join(known) or 'none'}"
                )
        changed = object.__new__(type(self))
        vars(changed).update(values)
        return changed

    @cached_property
    def numbers(self) -> frozenset[tuple[str, float]]:
        """The settings that `for_push` can replace, with their values."""
        values = self._settings()
        values |= zip(_BETAS, values.get("betas", ()), strict=False)
        return frozenset(pair for pair in values.items() if type(pair[1]) is float)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._checks}

    def __getstate__(self) -> dict[str, Any]:
        return self._settings()  # not `program`: kernels are cached by its identity


@dataclass(frozen=True)
class Descent(Optimizer):
    """The settings that the rules from torch.optim have in common."""

    lr: Amount = 1e-3
    _: KW_ONLY
    weight_decay: Amount = 0.0
    maximize: Flag = False
    regularization: Penalty = "l2"
    lr_mult: Amount = 1.0
    decay_mult: Amount = 1.0
    schedule: OptionalSchedule = None

    def rate(self, count: int) -> float:
        return self.lr * self.lr_mult * (self.schedule(count) if self.schedule else 1.0)

    @cached_property
    def decay(self) -> float:
        return self.weight_decay * self.decay_mult

    def penalty(self, w: Scalar) -> Scalar:
        """The regularisation's gradient."""
        return w if self.regularization == "l2" else sign(w)

    def directed(self, g: Scalar) -> Scalar:
        return -g if self.maximize else g

    def regularized(self, w: Scalar, g: Scalar, decay: Scalar) -> Scalar:
        return self.directed(g) + decay * self.penalty(w)
