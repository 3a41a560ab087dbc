"""Filling a new table with copies of rows, from a checkpoint or from other shards."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.tables.history import History
from pserver.storage.tables.snapshot import Chunk
from pserver_proto.model.tensors import FLOAT32, Array

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


def with_states(records: Array, held: Sequence[str], wanted: Sequence[str]) -> Array:
    """Only the buffer of an unused momentum can be lacking, and that is zeros."""
    if held == wanted:
        return records
    result = np.zeros((len(records), 1 + len(wanted), records.shape[2]), FLOAT32)
    result[:, 0] = records[:, 0]
    for array, state in enumerate(wanted, 1):
        if state in held:
            result[:, array] = records[:, 1 + held.index(state)]
    return result


class Filling:
    """Until `end`, the table takes no other call, and its rows count towards no `max_rows`."""

    def __init__(self, table: "Table") -> None:
        self.table, self._start = table, table.uptime()

    def discard(self) -> None:
        for store in self.table.stores.values():
            store.move_to(Budget())

    def remove(self, store: str, ids: Array) -> None:
        own = self.table.stores[store]
        own.remove(own.find(ids))

    def merge(
        self,
        store: str,
        chunk: Chunk,
        states: Sequence[str],
        *,
        are_new: bool,
        now: float | None = None,
    ) -> None:
        """`states` are those of the chunk's records. Its idle times end at the uptime `now`, or
        else at the filling's start."""
        own, rule = self.table.stores[store], self.table.spec.optimizer
        if others := [state for state in states if state not in own.layout.states]:
            momentum = with_states(chunk.values, states, others)[:, 1:]
            if rule and momentum.view(np.int32).any():  # -0.0 shows a use
                own.widen(rule.variants[-1].row_states)
        values = with_states(chunk.values, states, own.layout.states)
        own.merge(chunk._replace(values=values), now or self._start, are_new=are_new)

    def end(self, stamp: int, *, by_clocks: bool = False) -> None:
        """Past its limit, the table keeps the most recently used rows. `stamp` is at least that of
        any row, and `by_clocks` is as for `RowStore.end_filling`."""
        table = self.table
        for store in table.stores.values():
            store.end_filling(stamp, by_clocks=by_clocks)
        if (limit := table.rows.limit) is not None and len(table.rows) > limit:
            table.remove_oldest(0, len(table.rows) - limit)
        for store in table.stores.values():
            store.history = History()
