"""The tables that a TableCall or a TableBatch names, and the ids and rows in its payload."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pserver.logic.round import Unit
from pserver.shard.shard import Shard
from pserver_proto import model_pb2
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lane_pb2 import TableBatch, TableCall
from pserver_proto.limits import MAX_TABLES
from pserver_proto.model import tensors
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, HALVES, INT64, Array, require_finite

if TYPE_CHECKING:
    from pserver.storage.tables.group import Batch, TableGroup

_WITH_VALUES = {
    TableCall.GRADIENT: "gradient",
    TableCall.WRITE: "new values",
    TableCall.LOAD_ROWS: "new values",
}
_BATCH_ACTIONS = (TableCall.READ, TableCall.USE, TableCall.GRADIENT)


@functools.lru_cache(maxsize=2 * MAX_TABLES)
def _spec(message: bytes) -> TableSpec:
    return TableSpec.from_proto(model_pb2.Table.FromString(message))


class _Resolved(NamedTuple):
    removals: int  # the shard's count at the time
    groups: list["TableGroup"]
    every: "TableGroup | None"  # in the order of the names


class TableRequest:
    """A TableCall counts as a batch of one table. `call` has its other fields."""

    def __init__(self, message: TableCall | TableBatch, shard: Shard) -> None:
        self.action, self._shard = message.action, shard
        if isinstance(message, TableBatch):
            self.call, self._has_counts, groups = TableCall(), True, list(message.groups)
        else:
            self.call, self._has_counts = message, False
            groups = [TableBatch.Group(tables=[message.table], settings=[message.settings])]
        self.specs = [[_spec(table.SerializeToString()) for table in g.tables] for g in groups]
        self.settings = [[*group.settings] or [0] * len(group.tables) for group in groups]
        self.names = sorted(spec.name for specs in self.specs for spec in specs)
        if self._has_counts:
            self._check_batch()
        is_gradient = self.action == TableCall.GRADIENT
        self._dtype = tensors.dtype_from_code(message.dtype) if is_gradient else FLOAT32
        if self._dtype != FLOAT32 and self._dtype not in HALVES:
            raise InvalidArgumentError(
                f"the gradient of table {self.names[0]} cannot be {self._dtype}"
            )
        self._resolved = _Resolved(-1, [], None)

    def _check_batch(self) -> None:
        if self.action not in _BATCH_ACTIONS:
            raise InvalidArgumentError(f"a batch of tables cannot have action {self.action}")
        if not self.names or len(set(self.names)) < len(self.names):
            raise InvalidArgumentError("a batch needs tables, and may name each only once")
        for specs, settings in zip(self.specs, self.settings, strict=True):
            if len({spec.dim for spec in specs}) != 1 or len(settings) != len(specs):
                raise InvalidArgumentError("a group needs tables of one width, each with settings")

    def groups(self) -> list["TableGroup"]:
        """The shard's tables for `specs`."""
        if self._resolved.removals != (removals := self._shard.tables.removals):
            from pserver.storage.tables.group import TableGroup

            table = self._shard.definitions.table
            groups = [TableGroup([*map(table, specs)]) for specs in self.specs]
            tables = sorted((t for g in groups for t in g.tables), key=lambda t: t.spec.name)
            self._resolved = _Resolved(removals, groups, TableGroup(tables))
        return self._resolved.groups

    def group_of(self, names: Sequence[Unit]) -> "TableGroup":
        """After `groups`: the tables with some of `names`, in their order."""
        assert self._resolved.every
        return self._resolved.every.among(names)

    def decode(self, payload: Array) -> list[tuple["TableGroup", "Batch"]]:
        """Checked ids for each group. Any values are float32, and may lie in the payload."""
        sections, rest = [], payload
        for group in self.groups():
            batch, rest = self._section(group, rest)
            sections.append((group, batch))
        if len(rest):
            raise self._wrong_size(payload)
        return sections

    def _section(self, group: "TableGroup", data: Array) -> tuple["Batch", Array]:
        dim, what = group.tables[0].spec.dim, _WITH_VALUES.get(self.action)
        row_bytes = dim * self._dtype.itemsize if what else 0
        bounds, rest = self._bounds(len(group.tables), data, INT64.itemsize + row_bytes)
        count = int(bounds[-1])
        size = count * (INT64.itemsize + row_bytes)
        padded = size + -size % INT64.itemsize if self._has_counts else size
        if padded > len(rest):
            raise self._wrong_size(data)
        # A copy, since the reply may overlay them, and since the kernels trust them not to change.
        ids = np.frombuffer(rest, INT64, count).copy()
        values = rest[ids.nbytes : size].view(self._dtype)
        batch = group.batch(bounds, ids, values.reshape(-1, dim).astype(FLOAT32, copy=False))
        if not tensors.all_finite(values):
            for k, table in enumerate(group.tables):
                own = batch.values[batch.part(k)].reshape(-1)
                require_finite(own, f"the {what} of table {table.spec.name}")
        return batch, rest[padded:]

    def _bounds(self, tables: int, data: Array, id_bytes: int) -> tuple[Array, Array]:
        if not self._has_counts:
            if len(data) % id_bytes:
                raise InvalidArgumentError(
                    f"a call on table {self.names[0]} has {len(data)} bytes, "
                    f"but each id takes {id_bytes}"
                )
            return np.array([0, len(data) // id_bytes]), data
        if len(data) < (size := tables * INT64.itemsize):
            raise self._wrong_size(data)
        counts = np.frombuffer(data[:size].tobytes(), np.uint64)
        if counts.max() > len(data):
            raise self._wrong_size(data)
        bounds = np.zeros(tables + 1, INT64)
        np.add.accumulate(counts.view(INT64), out=bounds[1:])
        return bounds, data[size:]

    def _wrong_size(self, data: Array) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the counts of ids in a batch with table {self.names[0]} do not fit {len(data)} bytes"
        )
