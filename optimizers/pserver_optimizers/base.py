"""What all optimizers share: valid settings, and the way a push replaces them."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

# (weight, gradient, *state, *coefficients) -> (weight, *state), on scalars.
Rule = Callable[..., tuple[Any, ...]]

_BELOW_ONE = {"beta1", "beta2"}


@dataclass(frozen=True)
class Optimizer:
    """An update rule with its settings. Immutable, and valid once built."""

    averages: ClassVar[bool] = True
    state_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if hasattr(self, "betas"):
            object.__setattr__(self, "betas", tuple(self.betas))
        for name, value in self._numeric_settings().items():
            limit = 1 if name in _BELOW_ONE else math.inf
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be in [0, {limit}), not {value!r}"
                )

    def _numeric_settings(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        settings = {
            field.name: getattr(self, field.name) for field in fields if field.type is float
        }
        if hasattr(self, "betas"):
            settings["beta1"], settings["beta2"] = self.betas
        return settings

    def accepts(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind not in "iub"

    def for_push(self, lr: float | None, settings: tuple[tuple[str, float], ...]) -> Self:
        """A copy with numeric settings replaced. A rule with no rate ignores `lr`."""
        values = self._numeric_settings()
        if lr is not None and "lr" in values:
            values["lr"] = lr
        for name, value in settings:
            if name not in values:
                raise ValueError(
                    f"{type(self).__name__} has no numeric setting {name!r}; "
                    f"it has {', '.join(values) or 'none'}"
                )
            values[name] = value
        if "beta1" in values:
            values["betas"] = values.pop("beta1"), values.pop("beta2")
        return dataclasses.replace(self, **values)

    def rules(self) -> tuple[Rule, ...]:
        """Every rule that `plan` can choose, whatever a push replaces."""
        return (self.plan(0)[0],)

    def plan(self, count: int) -> tuple[Rule, tuple[float, ...]]:
        """The rule and its coefficients, for a block that has had `count` updates."""
        raise NotImplementedError
