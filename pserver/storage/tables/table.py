"""One shard's part of an embedding table: its settings, its stores and its lock."""

import functools
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.tables import admission, kernels
from pserver.storage.tables.snapshot import Chunk, Delta, Snapshot, StoreMark, rows_in_a_chunk
from pserver.storage.tables.store import RowStore, StoreGroup, whole
from pserver.storage.tables.vacancy import VacantError
from pserver_optimizers.rows import prepare_rows
from pserver_proto.errors import OutdatedError, unknown_table
from pserver_proto.lane_pb2 import Position, ScanStart
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, Array

# Each step advances the clock by this much, so that the order of use compares across shards.
_TICKS_IN_A_STEP = 1 << 20
# What one call may search or remove, since steps wait for it.
_SLOTS_AT_ONCE, _REMOVALS_AT_ONCE = 1 << 20, 1 << 15
_AFTER_SNAPSHOTS = ("alter", "clear", "replace", "vacate")  # the actions that discard arrays


class Changes(NamedTuple):
    ids: Array
    weights: Array
    end: int  # the slot at which the search has ended
    stamp: int  # the table's latest


class Mark(NamedTuple):
    """Where a table stood at one instant."""

    spec: TableSpec
    states: tuple[str, ...]
    stores: dict[str, StoreMark]


@functools.cache
def _normal_quantiles() -> Array:
    knots, normal = (1 << kernels.QUANTILE_BITS) + 1, statistics.NormalDist()
    return np.array([normal.inv_cdf((knot + 0.5) / knots) for knot in range(knots)], FLOAT32)


class Table:
    """`TableGroup` reads, writes and updates its rows. Ids are flat, writable int64.

    `uptime` gives the seconds that count for `ttl`.
    """

    kind = "table"

    def __init__(
        self,
        spec: TableSpec,
        place: Place,
        budget: Budget,
        overflows: Overflows,
        uptime: Callable[[], float],
    ) -> None:
        self.spec, self.place, self.overflows, self.uptime = spec, place, overflows, uptime
        self.steps = 0
        self.is_vacant = False
        self.lock = threading.Condition()
        self._budget = budget
        self.rows = self.new_rows(budget)
        self.counts: RowStore | None = None
        self._fit_stores()
        if spec.optimizer:
            prepare_rows(spec.optimizer)

    def new_rows(self, budget: Budget) -> RowStore:
        spec, rule = self.spec, self.spec.optimizer
        quantiles = _normal_quantiles() * np.float32(spec.init_std) + np.float32(0)  # no -0.0
        states = map(rule.initial_value, rule.variants[-1].row_states) if rule else ()
        state = np.array([*states], FLOAT32)

        def draw(ids: Array, slots: Array, records: Array) -> None:
            kernels.draw(ids, slots, records, spec.seed, quantiles, state)

        limit = spec.row_limit(self.place)
        return RowStore(f"table {spec.name}", spec.stores["rows"], draw, limit, budget)

    def fill(self, rows: RowStore, ids: Array, values: Array) -> None:
        """Write to a store from `new_rows`, which is not yet the table's."""
        StoreGroup([rows], whole(ids)).write(ids, values, self.uptime())

    @property
    def stores(self) -> dict[str, RowStore]:
        return {"rows": self.rows} | ({} if self.counts is None else {"counts": self.counts})

    @property
    def stored_bytes(self) -> int:
        return sum(store.stored_bytes for store in self.stores.values())

    def require_rows(self) -> None:
        """For a read. Call it with the lock."""
        self.require_present()
        if self.is_vacant:
            raise VacantError(self.spec.name)

    def require_present(self) -> None:
        if self.spec.is_dropped:
            raise unknown_table(self.spec.name, was_dropped=True)

    def count_step(self) -> None:
        self.steps += 1
        if self.rows.layout.is_ordered or self.counts is not None:
            for store in self.stores.values():
                store.advance_clock(self.steps * _TICKS_IN_A_STEP)

    # Changes, which only the journal calls

    @contextmanager
    def changing(self, action: str) -> Iterator[None]:
        """Waits while a snapshot is behind, to bound its backlog."""
        with self.lock:
            while self.rows.snapshots and (action in _AFTER_SNAPSHOTS or self._is_behind()):
                self.lock.wait()
            yield

    def _is_behind(self) -> bool:
        return any(each.is_behind for store in self.stores.values() for each in store.snapshots)

    def delete(self, ids: Array) -> None:
        self.require_present()
        for store in self.stores.values():
            store.remove(store.find(ids))

    def alter(self, spec: TableSpec) -> None:
        """Take new limits, which `trim` then enforces. A dropped table gives up its rows."""
        self.spec = spec
        if spec.is_dropped:
            self.clear()
        self._fit_stores()

    def _fit_stores(self) -> None:
        layout, rows = self.spec.stores["rows"], self.rows
        rows.keep_uses(is_ordered=layout.is_ordered, is_timed=layout.is_timed, now=self.uptime())
        rows.limit = self.spec.row_limit(self.place)
        if "counts" not in self.spec.stores:
            self._discard_counts()
        elif self.counts is None:
            self.counts = admission.new_counts(self.spec, self._budget)

    def _discard_counts(self) -> None:
        if self.counts is not None:
            self.counts.move_to(Budget())
            self.counts = None

    def trim(self) -> tuple[int, int]:
        """Remove some of the rows that have expired, or else that are past the limit.

        Returns the arguments with which `remove_oldest` does the same.
        """
        expired = len(self._expired(_REMOVALS_AT_ONCE))
        counts = expired, 0 if expired else min(self._surplus(), _REMOVALS_AT_ONCE)
        self.remove_oldest(*counts)
        return counts

    def remove_oldest(self, expired: int, evicted: int) -> None:
        if expired or evicted:
            self.rows.remove(self.rows.oldest(expired + evicted))
            self.rows.tally.expiries += expired
            self.rows.tally.evictions += evicted

    def needs_trim(self) -> bool:
        with self.lock:
            return bool(len(self._expired(1)) or self._surplus())

    def _expired(self, most: int) -> Array:
        ttl = self.spec.ttl
        return admission.NO_IDS if ttl is None else self.rows.oldest(most, self.uptime() - ttl)

    def _surplus(self) -> int:
        return 0 if self.rows.limit is None else max(0, len(self.rows) - self.rows.limit)

    def replace(self, rows: RowStore) -> None:
        """Take these from `new_rows` in place of the table's own."""
        self.require_present()
        self._install(rows)

    def _install(self, rows: RowStore) -> None:
        self.rows.move_to(Budget())
        rows.move_to(self._budget)
        self.rows, rows.tally, self.is_vacant = rows, self.rows.tally, False
        self._discard_counts()
        rows.keep_uses(is_ordered=rows.layout.is_ordered, is_timed=False, now=0)  # ages start anew
        self._fit_stores()
        self.overflows.forget(self.spec.name)

    def clear(self) -> None:
        self._install(self.new_rows(self._budget))

    def vacate(self) -> None:
        """`clear`, but there is nothing to read until `replace`."""
        self.clear()
        self.is_vacant = True

    # Scans

    def scan(self, part: int, parts: int) -> Array:
        with self.lock:
            self.require_rows()
            return self.rows.scan(part, parts)

    def start_scan(self, since: Position) -> ScanStart:
        with self.lock:
            self.require_rows()
            rows, history = self.rows, self.rows.history
            now = Position(history=history.id, stamp=rows.stamp, removals=history.removals)
            start = ScanStart(position=now, slots=len(rows))
            if (removed := history.removed_since(since)) is not None:
                start.continues, start.removed = True, removed[rows.find(removed) < 0].tobytes()
            return start

    def changes(self, history: int, since: int, below: int) -> Changes:
        """Some of the rows below a slot whose stamp is above `since`."""
        with self.lock:
            self.require_rows()
            rows, dim = self.rows, self.spec.dim
            if history != rows.history.id:
                raise OutdatedError(
                    f"table {self.spec.name} was loaded, restored or created again during the "
                    "scan; scan it again, without `since`"
                )
            start, most = max(0, below - _SLOTS_AT_ONCE), rows_in_a_chunk((1, dim))
            slots, end = rows.changed(since, start, below, most)
            ids, weights = rows.ids_at(slots), np.empty((len(slots), dim), FLOAT32)
            StoreGroup([rows], whole(slots)).read(ids, slots, [], weights)
            return Changes(ids, weights, end, rows.stamp)

    # Copying

    def mark(self) -> Mark:
        stores = {key: store.mark() for key, store in self.stores.items()}
        return Mark(self.spec, self.rows.layout.states, stores)

    def since(self, mark: Mark | None) -> dict[str, Delta] | None:
        """By store. None if only a whole copy will do."""
        if not mark or (mark.spec, mark.states) != (self.spec, self.rows.layout.states):
            return None
        deltas = {key: store.since(mark.stores[key]) for key, store in self.stores.items()}
        known = {key: delta for key, delta in deltas.items() if delta}
        return known if len(known) == len(deltas) else None

    @contextmanager
    def snapshots(self, deltas: Mapping[str, Delta] | None = None) -> Iterator[dict[str, Snapshot]]:
        """A snapshot of each store, or of its changes if none has come since `deltas`.

        Keep calling `take`, or changes to the table will block.
        """
        with self.lock:
            stores, opened, now = self.stores, {}, self.uptime()
            for key, store in stores.items():
                record = store.layout.record
                copy = functools.partial(store.copy, arrays=record[0], now=now)
                skipped = deltas[key].unchanged if deltas else np.zeros(len(store), bool)
                opened[key] = Snapshot(skipped, record, copy)
                store.snapshots.append(opened[key])
        try:
            yield opened
        finally:
            with self.lock:
                for key, snapshot in opened.items():
                    stores[key].snapshots.remove(snapshot)
                self.lock.notify_all()

    @contextmanager
    def changes_since(
        self, mark: Mark | None
    ) -> Iterator[tuple[Mark, dict[str, Delta] | None, dict[str, Snapshot]]]:
        """`mark`, `since` and `snapshots` at one instant, while training goes on. From the first
        call, the stores log all of their removals."""
        with ExitStack() as stack:
            with self.lock:
                self.require_rows()
                for store in self.stores.values() if mark is None else ():
                    store.history.log_all(True)
                now, deltas = self.mark(), self.since(mark)
                snapshots = stack.enter_context(self.snapshots(deltas))
            yield now, deltas, snapshots

    def take(self, snapshot: Snapshot) -> list[Chunk]:
        with self.lock:
            self.lock.notify_all()
            return snapshot.take()
