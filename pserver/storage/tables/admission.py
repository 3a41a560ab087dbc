"""Counting the pushes of ids that have no row yet, for `min_count`."""

from collections.abc import Iterable

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.tables.store import RowStore, StoreGroup, distinct, whole
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import INT64, Array

NO_IDS = np.empty(0, INT64)
# A shard counts pushes for at least this many ids: without and with max_rows.
_CANDIDATES, _CAPPED_CANDIDATES = 1 << 20, 1 << 16


def _start_at_zero(ids: Array, slots: Array, records: Array) -> None:
    records[slots] = 0


def new_counts(spec: TableSpec, budget: Budget) -> RowStore:
    what = f"the admission counts of table {spec.name}"
    return RowStore(what, spec.stores["counts"], _start_at_zero, 0, budget)


def fit_counts(counts: RowStore, rows: RowStore) -> None:
    """Let the counts grow with the table, since a larger table has more ids waiting."""
    least = _CANDIDATES if rows.limit is None else max(_CAPPED_CANDIDATES, 2 * rows.limit)
    counts.limit = max(least, len(counts), len(rows))


def admit(counts: RowStore, rows: RowStore, pushes: Iterable[Array], min_count: int) -> Array:
    """Count the pushes of ids that have no row, and return those that now get one.

    Counts are exact, but the least recently used are evicted, so an id may be admitted late.
    """
    fit_counts(counts, rows)
    admitted = NO_IDS
    for ids in pushes:
        waiting = distinct(ids[rows.find(ids) < 0])
        slots, _ = StoreGroup([counts], whole(waiting)).use(waiting, 0, {})
        waiting, slots = waiting[slots >= 0], slots[slots >= 0]
        StoreGroup([counts], whole(slots)).stamp(slots)
        counts.records[slots, 0, 0] += 1
        admitted = np.concatenate([admitted, waiting[counts.records[slots, 0, 0] >= min_count]])
    return admitted


def reset_counts(counts: RowStore, admitted: Array) -> None:
    """Make an id count from 0 if it loses its row. `admit` has preserved and stamped these."""
    slots = counts.find(admitted)
    counts.records[slots[slots >= 0]] = 0
