"""The definition of an embedding table, without its rows."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from pserver_optimizers import Optimizer
from pserver_proto import limits, model_pb2
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.optimizer_config import optimizer_from_proto, optimizer_to_proto
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import check_name, shared_optimizer
from pserver_proto.model.tensors import FLOAT32

STAMP_BYTES = 8
_INDEX_BYTES, _ORDER_BYTES, _TIME_BYTES = 24, 24, 8
_MAX_INIT_STD = 1e30  # so that every first value is finite in float32
_FIXED = ("dim", "optimizer", "init_std", "seed")


class Layout(NamedTuple):
    """What a shard keeps for each id: `dim` float32 weights, and as many for each of `states`."""

    dim: int
    states: tuple[str, ...]
    is_ordered: bool  # whether it keeps the order of last use
    is_timed: bool  # and the time of that use

    @property
    def record(self) -> tuple[int, int]:
        return 1 + len(self.states), self.dim

    @property
    def row_bytes(self) -> int:
        """What a row counts towards --max-memory."""
        of_use = _ORDER_BYTES * self.is_ordered + _TIME_BYTES * self.is_timed
        return FLOAT32.itemsize * math.prod(self.record) + _INDEX_BYTES + STAMP_BYTES + of_use


class Limits(NamedTuple):
    """The settings that `alter_table` changes."""

    max_rows: int | None
    min_count: int
    ttl: float | None

    @classmethod
    def from_proto(cls, message: model_pb2.Table | model_pb2.TableLimits) -> Self:
        cap = message.max_rows if message.HasField("max_rows") else None
        return cls(cap, message.min_count, message.ttl if message.HasField("ttl") else None)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """The constructor checks the settings. model.proto explains the fields."""

    kind: ClassVar[str] = "table"

    name: str
    dim: int
    optimizer: Optimizer | None
    init_std: float
    seed: int
    max_rows: int | None
    min_count: int
    ttl: float | None = None
    generation: int = 0
    created: int = 0
    is_dropped: bool = False
    first: Limits | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        self._make_whole("dim", 1, limits.MAX_ROW_VALUES)
        self._make_whole("seed", 0, (1 << 64) - 1)
        self._make_whole("min_count", 1, limits.MAX_MIN_COUNT)
        self._make_whole("generation", 0, (1 << 63) - 1)
        if self.max_rows is not None:
            self._make_whole("max_rows", 1, (1 << 63) - 1)
        if self.ttl is not None and not 0 < self.ttl < math.inf:
            raise self._refusal("ttl", "be a number of seconds above 0")
        deviation: object = self.init_std
        if not isinstance(deviation, numbers.Real) or not 0 <= float(deviation) <= _MAX_INIT_STD:
            raise self._refusal("init_std", f"be a number from 0 to {_MAX_INIT_STD:g}")
        object.__setattr__(self, "init_std", float(deviation))
        if not isinstance(self.optimizer, Optimizer | None):
            raise self._refusal("optimizer", "come from pserver_optimizers")

    def __hash__(self) -> int:
        return hash(self.name)  # every step hashes specs, and an optimizer's hash is slow

    def _make_whole(self, field: str, least: int, most: int) -> None:
        value = getattr(self, field)
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not whole or not least <= int(value) <= most:
            raise self._refusal(field, f"be a whole number from {least} to {most}")
        object.__setattr__(self, field, int(value))

    def _refusal(self, field: str, rule: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"table {self.name}: {field} must {rule}, not {getattr(self, field)!r}"
        )

    # Generations

    @property
    def limits(self) -> Limits:
        return Limits(self.max_rows, self.min_count, self.ttl)

    def altered(self, to: Limits) -> Self:
        following, first = self.generation + 1, self.first or self.limits
        return dataclasses.replace(self, **to._asdict(), generation=following, first=first)

    def dropped(self) -> Self:
        return dataclasses.replace(self, generation=self.generation + 1, is_dropped=True)

    def after(self, dropped: Self) -> Self:
        """As a new table under the name of `dropped`."""
        following = dropped.generation + 1
        return dataclasses.replace(self, generation=following, created=following, first=None)

    def as_created(self) -> Self:
        return dataclasses.replace(self, **self.first._asdict(), first=None) if self.first else self

    def keeps_rows_of(self, earlier: Self) -> bool:
        is_same = self.created == earlier.created and not self._differences(earlier, _FIXED)
        return is_same and not self.is_dropped

    def require_declared(self, asked: Self) -> None:
        """For `init_table`, which may give the limits that the table has, or had at first."""
        advice = "" if self._differences(asked, _FIXED) else "; alter_table changes that"
        fields = _FIXED if asked.limits == self.first else (*_FIXED, *Limits._fields)
        self._require_equal(asked, fields, advice)

    def require_same_rows(self, asked: Self) -> None:
        """For any other call, whose client need not have heard of an alteration."""
        self._require_equal(asked, _FIXED, "")

    def _require_equal(self, asked: Self, fields: Iterable[str], advice: str) -> None:
        if differences := "; ".join(self._differences(asked, fields)):
            raise InvalidArgumentError(f"table {self.name} exists with {differences}{advice}")

    def _differences(self, asked: Self, fields: Iterable[str]) -> list[str]:
        return [
            f"{name}={getattr(self, name)!r}, not {getattr(asked, name)!r}"
            for name in fields
            if getattr(self, name) != getattr(asked, name)
        ]

    # On a shard

    def row_limit(self, place: Place) -> int | None:
        """One shard's part of `max_rows`."""
        if self.max_rows is None:
            return None
        if self.max_rows < place.shards:
            raise self._refusal("max_rows", f"be at least the number of shards, {place.shards}")
        return self.max_rows // place.shards + (place.shard < self.max_rows % place.shards)

    @cached_property
    def stores(self) -> dict[str, Layout]:
        """The layout of "rows" and, with `min_count`, of "counts": how often each id that has no
        row yet was pushed. A push that brings momentum adds its state to the rows."""
        states, is_timed = self.optimizer.row_states if self.optimizer else (), self.ttl is not None
        rows = {"rows": Layout(self.dim, states, is_timed or self.max_rows is not None, is_timed)}
        return rows | ({"counts": Layout(1, (), True, False)} if self.min_count > 1 else {})

    @cached_property
    def message(self) -> model_pb2.Table:
        """This spec as a message. It is cached, so callers must not change it."""
        return model_pb2.Table(
            name=self.name,
            dim=self.dim,
            optimizer=optimizer_to_proto(self.optimizer) if self.optimizer else None,
            init_std=self.init_std,
            seed=self.seed,
            **self.limits._asdict(),
            generation=self.generation,
            created=self.created,
            dropped=self.is_dropped,
            first=model_pb2.TableLimits(**self.first._asdict()) if self.first else None,
        )

    @classmethod
    def from_proto(cls, message: model_pb2.Table) -> Self:
        name, optimizer = check_name(message.name), None
        try:
            if message.HasField("optimizer"):
                optimizer = shared_optimizer(optimizer_from_proto(message.optimizer))
        except ValueError as error:
            raise InvalidArgumentError(f"table {name}: {error}") from None
        first = Limits.from_proto(message.first) if message.HasField("first") else None
        settings = message.dim, optimizer, message.init_std, message.seed
        age = message.generation, message.created, message.dropped
        spec = cls(name, *settings, *Limits.from_proto(message), *age, first)
        spec.as_created()  # checks `first`
        return spec


def newest(specs: Iterable[TableSpec]) -> dict[str, TableSpec]:
    """By name, the one in force. Of equal generations it is the first."""
    chosen: dict[str, TableSpec] = {}
    for spec in specs:
        if chosen.setdefault(spec.name, spec).generation < spec.generation:
            chosen[spec.name] = spec
    return chosen
