"""The description of an embedding table, without its rows."""

import dataclasses
import math
import numbers
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from pserver_optimizers import Optimizer
from pserver_proto import limits, model_pb2
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.optimizer_config import optimizer_from_proto, optimizer_to_proto
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import check_name
from pserver_proto.model.tensors import FLOAT32

_MAX_INIT_STD = 1e30  # so that every first value is finite in float32


class Layout(NamedTuple):
    """What a shard keeps for each id: float32 of shape `record`; if it `evicts`, the last use."""

    record: tuple[int, int]
    evicts: bool

    @property
    def row_bytes(self) -> int:
        """What a row counts towards --max-memory, with its index entry and its eviction entry."""
        return FLOAT32.itemsize * math.prod(self.record) + (48 if self.evicts else 24)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """The constructor checks every field. model.proto explains them."""

    kind: ClassVar[str] = "table"

    name: str
    dim: int
    optimizer: Optimizer | None
    init_std: float
    seed: int
    max_rows: int | None
    min_count: int

    def __post_init__(self) -> None:
        check_name(self.name)
        self._make_whole("dim", 1, limits.MAX_ROW_VALUES)
        self._make_whole("seed", 0, (1 << 64) - 1)
        self._make_whole("min_count", 1, limits.MAX_MIN_COUNT)
        if self.max_rows is not None:
            self._make_whole("max_rows", 1, (1 << 63) - 1)
        deviation: object = self.init_std
        if not isinstance(deviation, numbers.Real) or not 0 <= float(deviation) <= _MAX_INIT_STD:
            raise self._refusal("init_std", f"be a number from 0 to {_MAX_INIT_STD:g}")
        object.__setattr__(self, "init_std", float(deviation))
        if not isinstance(self.optimizer, Optimizer | None):
            raise self._refusal("optimizer", "come from pserver_optimizers")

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

    def require_same(self, asked: Self) -> None:
        differences = [
            f"{name}={getattr(self, name)!r}, not {getattr(asked, name)!r}"
            for name in (field.name for field in dataclasses.fields(self))
            if getattr(self, name) != getattr(asked, name)
        ]
        if differences:
            raise InvalidArgumentError(f"table {self.name} exists with {'; '.join(differences)}")

    def row_limit(self, place: Place) -> int | None:
        """One shard's part of `max_rows`."""
        if self.max_rows is None:
            return None
        if self.max_rows < place.shards:
            raise self._refusal("max_rows", f"be at least the number of shards, {place.shards}")
        return self.max_rows // place.shards + (place.shard < self.max_rows % place.shards)

    @cached_property
    def stores(self) -> dict[str, Layout]:
        """The layout of "rows" (weights, then optimizer state) and, with `min_count`, of "counts"
        (how often each id that has no row yet was pushed)."""
        arrays = 1 + len(self.optimizer.state_names if self.optimizer else ())
        rows = {"rows": Layout((arrays, self.dim), evicts=self.max_rows is not None)}
        return rows | ({"counts": Layout((1, 1), evicts=True)} if self.min_count > 1 else {})

    @cached_property
    def message(self) -> model_pb2.Table:
        """This spec as a message. It is cached, so callers must not change it."""
        return model_pb2.Table(
            name=self.name,
            dim=self.dim,
            optimizer=optimizer_to_proto(self.optimizer) if self.optimizer else None,
            init_std=self.init_std,
            seed=self.seed,
            max_rows=self.max_rows,
            min_count=self.min_count,
        )

    @classmethod
    def from_proto(cls, message: model_pb2.Table) -> Self:
        name = check_name(message.name)
        try:
            trained = message.HasField("optimizer")
            optimizer = optimizer_from_proto(message.optimizer) if trained else None
        except ValueError as error:
            raise InvalidArgumentError(f"table {name}: {error}") from None
        cap = message.max_rows if message.HasField("max_rows") else None
        return cls(
            name, message.dim, optimizer, message.init_std, message.seed, cap, message.min_count
        )
