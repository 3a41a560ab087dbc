"""Reading and updating the rows of many tables with one call of each kernel."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from pserver.logic.round import Mean, Unit, Update
from pserver.storage.tables import admission, kernels
from pserver.storage.tables.store import StoreGroup, whole
from pserver.storage.tables.table import Table
from pserver_optimizers import Optimizer
from pserver_optimizers.rows import update_rows
from pserver_proto.errors import InvalidArgumentError, unknown_table
from pserver_proto.model import clipping
from pserver_proto.model.tensors import FLOAT32, INT64, Array


class Batch(NamedTuple):
    """Rows of tables of one width. The k-th table has those from bounds[k] to bounds[k + 1]."""

    bounds: Array
    ids: Array
    values: Array

    def part(self, k: int) -> slice:
        return slice(self.bounds[k], self.bounds[k + 1])


class RowGradient(NamedTuple):
    """One push's rows for the k-th table of a batch, and the optimizer as that push has set it."""

    batch: Batch
    k: int
    optimizer: Optimizer

    @property
    def ids(self) -> Array:
        return self.batch.ids[self.batch.part(self.k)]

    def copy(self) -> "RowGradient":
        ids, values = self.ids.copy(), self.batch.values[self.batch.part(self.k)].copy()
        return RowGradient(Batch(whole(ids), ids, values), 0, self.optimizer)


_Shares = list[tuple[float, RowGradient]]


class TableGroup:
    """Distinct tables. Callers check the values that they pass.

    Only the journal calls `use`, `write` and `apply`. A Batch needs tables of one width.
    """

    kind = "group"

    def __init__(self, tables: list[Table]) -> None:
        self.tables = tables
        self._by_name: dict[Unit, Table] = {table.spec.name: table for table in tables}
        self._locks = [table.lock for table in sorted(tables, key=lambda table: table.spec.name)]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        for lock in self._locks:
            lock.acquire()
        try:
            yield
        finally:
            for lock in self._locks:
                lock.release()

    def changing(self, action: str) -> AbstractContextManager[None]:
        """It waits for snapshots while it holds no lock, since they take the tables in turn."""
        for table in [table for table in self.tables if table.rows.snapshots]:
            with table.changing(action):
                pass
        return self._locked()

    def among(self, names: Sequence[Unit]) -> "TableGroup":
        """Those with these names, which stand in the tables' order."""
        if len(names) == len(self.tables):
            return self
        return TableGroup([self._by_name[name] for name in names])

    def batch(self, bounds: Array, ids: Array, values: Array) -> Batch:
        """Refuses an id of another shard."""
        place = self.tables[0].place
        if place.shards > 1 and (stray := kernels.first_stray(ids, *place)) >= 0:
            name = self.tables[np.searchsorted(bounds, stray, "right") - 1].spec.name
            raise InvalidArgumentError(f"id {ids[stray]} of table {name} does not live on {place}")
        return Batch(bounds, ids, values)

    def gradients(self, batch: Batch, optimizers: Iterable[Optimizer]) -> dict[Unit, RowGradient]:
        """What `apply` takes from one push, by name."""
        pairs = enumerate(zip(self._by_name, optimizers, strict=True))
        return {name: RowGradient(batch, k, optimizer) for k, (name, optimizer) in pairs}

    def _readable(self, bounds: Array) -> StoreGroup:
        for table in self.tables:
            if table.is_vacant or table.spec.is_dropped:
                table.require_rows()
        return StoreGroup([table.rows for table in self.tables], bounds)

    def read(self, batch: Batch) -> None:
        """Fill in the batch's values."""
        with self._locked():
            stores = self._readable(batch.bounds)
            stores.read(batch.ids, *stores.find(batch.ids), batch.values)

    def use(self, batch: Batch) -> None:
        """`read`, which also creates absent rows and marks all as used."""
        stores, tables = self._readable(batch.bounds), self.tables
        admitted = {k: admission.NO_IDS for k, t in enumerate(tables) if t.counts is not None}
        stores.read(batch.ids, *stores.use(batch.ids, tables[0].uptime(), admitted), batch.values)

    def write(self, batch: Batch) -> None:
        for table in self.tables:
            table.require_present()
        stores = StoreGroup([table.rows for table in self.tables], batch.bounds)
        stores.write(batch.ids, batch.values, self.tables[0].uptime())

    def apply(self, *updates: Update) -> None:
        """One for each table. Their gradients are RowGradients, which this may overwrite."""
        alike: dict[tuple[int, ...], list[tuple[Table, _Shares]]] = {}
        for table, update in zip(self.tables, updates, strict=True):
            table.require_present()
            assert table.spec.optimizer
            if shares := update.shares(mean=table.spec.optimizer.averages):
                key = id(shares[0][1].optimizer), *[id(gradient.batch) for _, gradient in shares]
                alike.setdefault(key, []).append((table, shares))
        with ExitStack() as pending:  # one that fails keeps no other from counting its step
            for members in reversed(alike.values()):
                tables, all_shares = zip(*members, strict=True)
                pending.callback(_update, tables, all_shares, updates[0].factor)

    def average(self, update: Update, earlier: Mean | None, *, measures: bool) -> Mean:
        """Keep one table's gradients for `apply`. With `measures`, the Mean has its squares."""
        (table,), squares = self.tables, []
        assert table.spec.optimizer and not earlier  # a table comes in one part
        update = update._replace(gradients=[(weight, g.copy()) for weight, g in update.gradients])
        if measures and table.spec.optimizer.averages and (shares := update.shares(mean=True)):
            bounds, ids, values = _join([table], [shares])
            slots = np.zeros(len(ids), INT64)
            kernels.fold(bounds, ids, slots, values)
            rows = values[slots == 0].reshape(-1)
            squares = clipping.squares(rows, np.arange(0, len(rows) + 1, table.spec.dim))
        return Mean(self.apply, update, squares)


def _update(tables: Sequence[Table], all_shares: Sequence[_Shares], factor: float) -> None:
    """For tables with one optimizer, whose gradients all come from the same batches."""
    scale, (_, _, optimizer) = all_shares[0][0]
    if len(all_shares[0]) == 1:  # the rule's kernel can do the scaling
        batch = _join(tables, [[(1.0, gradient)] for ((_, gradient),) in all_shares])
    else:
        scale, batch = 1.0, _join(tables, all_shares)
    scale *= factor if optimizer.averages else 1.0
    counts, states, admitted = [table.steps for table in tables], optimizer.row_states, {}
    for table in tables:
        table.count_step()  # also if this shard is full, since the other shards count it
    for k, table in enumerate(tables):
        if len(states) > len(table.rows.layout.states):
            table.rows.widen(states)
        if table.counts is not None:
            pushes = [gradient.ids for _, gradient in all_shares[k]]
            admitted[k] = admission.admit(table.counts, table.rows, pushes, table.spec.min_count)
    stores = StoreGroup([table.rows for table in tables], batch.bounds)
    slots, _ = stores.use(batch.ids, tables[0].uptime(), admitted)
    for k, ids in admitted.items():
        admission.reset_counts(tables[k].stores["counts"], ids)
    kernels.fold(batch.bounds, batch.ids, slots, batch.values)
    addresses = stores.stamp(slots)
    for count, run in itertools.groupby(range(len(tables)), counts.__getitem__):
        numbers = list(run)
        part = slice(batch.bounds[numbers[0]], batch.bounds[numbers[-1] + 1])
        if update_rows(optimizer, count, addresses[part], batch.values[part], scale):
            for k in numbers:
                _report_overflow(tables[k], slots[batch.part(k)])


def _join(tables: Sequence[Table], all_shares: Sequence[_Shares]) -> Batch:
    """Each table's scaled gradients end to end. It may be the batch that they came in."""
    sources = [
        (share, gradient.batch, [shares[n][1].k for shares in all_shares])
        for n, (share, gradient) in enumerate(all_shares[0])
    ]
    spec = tables[0].spec
    if any(batch.values.shape[1] != spec.dim for _, batch, _ in sources):
        raise unknown_table(spec.name, was_dropped=True)  # and declared again within the round
    share, batch, chosen = sources[0]
    if len(sources) == 1 == share and chosen == [*range(len(batch.bounds) - 1)]:
        return batch
    bounds = np.zeros(len(tables) + 1, INT64)
    for _, batch, chosen in sources:
        bounds[1:] += np.diff(batch.bounds)[chosen].cumsum()
    ids, values = np.empty(bounds[-1], INT64), np.empty((bounds[-1], spec.dim), FLOAT32)
    ends = bounds.copy()
    for share, batch, chosen in sources:
        kernels.append(*batch, np.array(chosen), share, ends, ids, values)
    return Batch(bounds, ids, values)


def _report_overflow(table: Table, slots: Array) -> None:
    slots = slots[slots >= 0]
    overflowed = slots[~np.isfinite(table.rows.records[slots]).all(axis=(1, 2))]
    if len(overflowed):
        table.overflows.in_row(table.spec.name, int(table.rows.ids_at(overflowed)[0]))
