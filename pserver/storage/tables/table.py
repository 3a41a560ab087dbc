"""One shard's part of an embedding table."""

import functools
import statistics
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pserver.logic.round import Mean, Update
from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.tables import kernels
from pserver.storage.tables.snapshot import Chunk, Snapshot
from pserver.storage.tables.store import RowStore, distinct, first_positions
from pserver_optimizers import Optimizer
from pserver_optimizers.rows import initial_state, prepare_rows, update_rows
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model import clipping
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array

_NO_IDS = np.empty(0, INT64)
# Each step advances the clock by this much, so that times of use compare across shards.
_TICKS_IN_A_STEP = 1 << 20
# A shard counts pushes for at least this many ids that have no row: without and with max_rows.
_CANDIDATES, _CAPPED_CANDIDATES = 1 << 20, 1 << 16


class RowGradient(NamedTuple):
    """One push's rows, and the optimizer as that push has set it."""

    ids: Array
    values: Array
    optimizer: Optimizer


@functools.cache
def _normal_quantiles() -> Array:
    knots, normal = (1 << kernels.QUANTILE_BITS) + 1, statistics.NormalDist()
    return np.array([normal.inv_cdf((knot + 0.5) / knots) for knot in range(knots)], FLOAT32)


def _start_at_zero(ids: Array, slots: Array, records: Array) -> None:
    records[slots] = 0


class Table:
    """Ids are flat, writable int64, and callers check the values that they pass.

    Only the journal calls `use`, `write`, `apply` and `clear`.
    """

    def __init__(self, spec: TableSpec, place: Place, budget: Budget, overflows: Overflows) -> None:
        self.spec = spec
        self.steps = 0
        self._place, self._overflows = place, overflows
        self._lock = threading.Condition()
        self._quantiles = _normal_quantiles() * np.float32(spec.init_std) + np.float32(0)  # no -0.0
        self._state = np.array(initial_state(spec.optimizer) if spec.optimizer else (), FLOAT32)
        shape, limit = spec.stores["rows"].record, spec.row_limit(place)
        self.rows = RowStore(f"table {spec.name}", shape, self._draw, limit, budget)
        self.stores = {"rows": self.rows}
        if counts := spec.stores.get("counts"):
            candidates = _CANDIDATES if limit is None else max(_CAPPED_CANDIDATES, 2 * limit)
            what = f"the admission counts of table {spec.name}"
            store = RowStore(what, counts.record, _start_at_zero, candidates, budget)
            self.stores["counts"] = store
        if spec.optimizer:
            prepare_rows(spec.optimizer)

    def _draw(self, ids: Array, slots: Array, records: Array) -> None:
        kernels.draw(ids, slots, records, self.spec.seed, self._quantiles, self._state)

    def gradient(self, ids: Array, values: Array, optimizer: Optimizer) -> RowGradient:
        """What `apply` takes from one push. `values` may be of a half type."""
        return RowGradient(ids, values.astype(FLOAT32, copy=False), optimizer)

    @contextmanager
    def changing(self, action: str) -> Iterator[None]:
        """Waits while a snapshot is behind, to bound its backlog. `clear` waits for all to end."""
        with self._lock:
            while self.rows.snapshots and (action == "clear" or self._is_behind()):
                self._lock.wait()
            yield

    def _is_behind(self) -> bool:
        return any(each.is_behind for store in self.stores.values() for each in store.snapshots)

    def require_local(self, ids: Array) -> None:
        if self._place.shards > 1 and (stray := kernels.first_stray(ids, *self._place)) >= 0:
            raise InvalidArgumentError(
                f"id {ids[stray]} of table {self.spec.name} does not live on {self._place}"
            )

    def read(self, ids: Array, out: Array) -> None:
        with self._lock:
            self._copy_rows(ids, *self.rows.find(ids), out)

    def use(self, ids: Array, out: Array) -> None:
        """`read`, which also creates absent rows and marks all as used."""
        self._copy_rows(ids, *self.rows.use(ids, _NO_IDS if "counts" in self.stores else None), out)

    def _copy_rows(self, ids: Array, slots: Array, absent: int, out: Array) -> None:
        kernels.gather(self.rows.records, slots, out)
        if absent:
            positions = np.flatnonzero(slots < 0)
            self._draw(ids[positions], positions, out.reshape(len(ids), 1, -1))

    def write(self, ids: Array, values: Array) -> None:
        slots, _ = self.rows.use(ids)
        kernels.scatter(self.rows.records, slots, values)

    def apply(self, update: Update) -> None:
        """Each gradient in `update` is a RowGradient, whose values this may overwrite."""
        assert self.spec.optimizer
        shares = update.shares(mean=self.spec.optimizer.averages)
        if not shares:
            return
        scale, (ids, values, optimizer) = shares[0] if len(shares) == 1 else (1.0, _join(shares))
        scale *= update.factor if self.spec.optimizer.averages else 1.0
        firsts = first_positions(ids)
        count = self.steps
        self.steps += 1  # also if this shard is full, since the other shards count it
        for store in self.stores.values():
            store.clock = max(store.clock, self.steps * _TICKS_IN_A_STEP)
        admitted = self._admit([gradient.ids for _, gradient in shares])
        slots, _ = self.rows.use(ids, admitted)
        if admitted is not None:
            self._reset_counts(admitted)
        kernels.fold(firsts, slots, values)
        overflowed = update_rows(optimizer, count, self.rows.records, slots, values, scale)
        if overflowed is not None:
            self._overflows.in_row(self.spec.name, int(ids[overflowed]))

    def average(self, update: Update, earlier: Mean | None, *, measures: bool) -> Mean:
        """Keep the gradients for a later `apply`. With `measures`, the Mean has its squares."""
        assert self.spec.optimizer and not earlier  # a table comes in one part
        copies = [(weight, g._replace(values=g.values.copy())) for weight, g in update.gradients]
        update, squares = update._replace(gradients=copies), []
        if measures and self.spec.optimizer.averages and (shares := update.shares(mean=True)):
            ids, values, _ = _join(shares)
            slots = np.zeros(len(ids), INT64)
            kernels.fold(first_positions(ids), slots, values)
            rows = values[slots == 0].reshape(-1)
            squares = clipping.squares(rows, np.arange(0, len(rows) + 1, self.spec.dim))
        return Mean(self.apply, update, squares)

    def _admit(self, pushes: Sequence[Array]) -> Array | None:
        """Count the pushes of ids that have no row, and return those that now get one.

        Counts are exact, but the least recently used are evicted, so an id may be admitted late.
        """
        counts = self.stores.get("counts")
        if counts is None:
            return None
        self._fit_counts()
        admitted = _NO_IDS
        for ids in pushes:
            waiting = distinct(ids[self.rows.find(ids)[0] < 0])
            slots, _ = counts.use(waiting)
            waiting, slots = waiting[slots >= 0], slots[slots >= 0]
            counts.records[slots, 0, 0] += 1
            ready = counts.records[slots, 0, 0] >= self.spec.min_count
            admitted = np.concatenate([admitted, waiting[ready]])
        return admitted

    def _reset_counts(self, admitted: Array) -> None:
        """Make an id count from 0 if its row is evicted. Snapshots copied these in `_admit`."""
        counts = self.stores["counts"]
        slots, _ = counts.find(admitted)
        counts.records[slots[slots >= 0]] = 0

    def _fit_counts(self) -> None:
        """Let the counts grow with the table, since a larger table has more ids waiting."""
        if (counts := self.stores.get("counts")) is not None:
            counts.limit = max(counts.limit or 0, len(self.rows))

    def load(self, store: str, chunks: Iterable[Chunk], last_uses: Array | None) -> None:
        """Fill one of a new table's stores. Load them in the order of `stores`."""
        with self._lock:
            self.stores[store].load(chunks, last_uses)
            self._fit_counts()

    def scan(self, part: int, parts: int) -> Array:
        with self._lock:
            return self.rows.scan(part, parts)

    def clear(self) -> None:
        for store in self.stores.values():
            store.clear()
        self._overflows.forget(self.spec.name)

    @contextmanager
    def snapshots(self) -> Iterator[dict[str, Snapshot]]:
        """A snapshot of each store. Keep calling `take`, or changes to the table will block."""
        with self._lock:
            opened = {key: Snapshot(len(s), s.shape, s.copy) for key, s in self.stores.items()}
            for key, snapshot in opened.items():
                self.stores[key].snapshots.append(snapshot)
        try:
            yield opened
        finally:
            with self._lock:
                for key, snapshot in opened.items():
                    self.stores[key].snapshots.remove(snapshot)
                self._lock.notify_all()

    def take(self, snapshot: Snapshot) -> list[Chunk]:
        with self._lock:
            self._lock.notify_all()
            return snapshot.take()


def _join(shares: list[tuple[float, RowGradient]]) -> RowGradient:
    """One gradient from many, with the optimizer of the first."""
    ids = np.concatenate([gradient.ids for _, gradient in shares])
    leading = shares[0][1]
    values, start = np.empty((len(ids), leading.values.shape[1]), FLOAT32), 0
    for share, gradient in shares:
        stop = start + len(gradient.ids)
        np.multiply(gradient.values, np.float32(share), out=values[start:stop])
        start = stop
    return RowGradient(ids, values, leading.optimizer)
