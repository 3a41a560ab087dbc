"""Records of float32 under 64-bit ids, in memory that grows smoothly or stays under a limit."""

from collections.abc import Callable, Iterable

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.tables import kernels
from pserver.storage.tables.growing import Growing
from pserver.storage.tables.snapshot import Chunk, Snapshot
from pserver_proto.errors import ExhaustedError
from pserver_proto.limits import MAX_SHARD_ROWS
from pserver_proto.model.table_specs import Layout
from pserver_proto.model.tensors import FLOAT32, INT64, Array

# (ids, slots, records): gives new rows their first records
Fill = Callable[[Array, Array, Array], None]


def first_positions(ids: Array) -> Array:
    """For each id, where it first occurs."""
    firsts = np.empty_like(ids)
    kernels.first_positions(ids, firsts, np.zeros(2 << len(ids).bit_length(), np.int32))
    return firsts


def distinct(ids: Array) -> Array:
    chosen: Array = ids[first_positions(ids) == np.arange(len(ids))]
    return chosen


class RowStore:
    """Not thread-safe. Ids are flat, contiguous int64.

    Rows fill the slots from 0 to len(self). At its `limit`, if it was given one, a new row takes
    the slot of the row unused for longest.
    """

    def __init__(
        self, what: str, shape: tuple[int, int], fill: Fill, limit: int | None, budget: Budget
    ) -> None:
        self.shape, self.limit = shape, limit
        self.clock = 0  # the time of the latest use; the table may advance it
        self.snapshots: list[Snapshot] = []  # each copies a row before the row changes
        self._what, self._fill, self._budget = what, fill, budget
        self._row_bytes = Layout(shape, evicts=limit is not None).row_bytes
        self._start_empty()

    def _start_empty(self) -> None:
        self._rows = 0
        self._records = Growing(FLOAT32, *self.shape)
        self._heads, self._nodes = Growing(np.int32), Growing(INT64, 2)
        self._heads.array[0] = -1
        self._order = None if self.limit is None else Growing(INT64, 3)

    def __len__(self) -> int:
        return self._rows

    @property
    def stored_bytes(self) -> int:
        return self._rows * self._row_bytes

    @property
    def records(self) -> Array:
        """The records by slot. Change only slots from `use`, and keep no view across a `use`."""
        return self._records.array

    def clear(self) -> None:
        """No snapshot may be open."""
        self._budget.claim(-self.stored_bytes, self._what)
        self._start_empty()

    def find(self, ids: Array) -> tuple[Array, int]:
        """Each id's slot or -1, and how many are absent."""
        slots = np.empty_like(ids)
        return slots, kernels.find(self._heads.array, self._nodes.array, self._rows, ids, slots)

    def use(self, ids: Array, admitted: Array | None = None) -> tuple[Array, int]:
        """`find`, after creating the absent ids, or only those that are `admitted`.

        A call never evicts a row that it returns, so with more ids than the limit some stay absent.
        If memory is full, it raises and creates no row.
        """
        before = self.clock
        slots, absent = self.find(ids)
        self._touch(slots)
        if not absent or (admitted is not None and not len(admitted)):
            return slots, absent
        self._add(distinct(ids[slots < 0] if admitted is None else admitted), before)
        return self.find(ids)

    def _touch(self, slots: Array) -> None:
        for snapshot in self.snapshots:
            snapshot.preserve(slots)
        if self._order:
            kernels.touch(self._order.array, slots, self.clock)
            self.clock += len(slots)

    def _add(self, ids: Array, unused_since: int) -> None:
        rows = self._rows
        more = len(ids) if self.limit is None else min(len(ids), self.limit - rows)
        self._make_room(more)
        heads, nodes = self._heads.array, self._nodes.array
        kernels.split(heads, nodes, rows, more)
        self._rows += more
        slots = np.arange(rows, rows + len(ids), dtype=INT64)
        evicted = slots[:0]
        if self._order:
            evicted = slots[more:][: kernels.oldest(self._order.array, unused_since, slots[more:])]
        ids, slots = ids[: more + len(evicted)], slots[: more + len(evicted)]
        self._touch(slots)
        kernels.unlink(heads, nodes, self._rows, evicted)
        kernels.link(heads, nodes, self._rows, ids, slots)
        self._fill(ids, slots, self.records)

    def _make_room(self, more: int) -> None:
        rows, what = self._rows + more, f"adding {more} rows to {self._what}"
        if rows > MAX_SHARD_ROWS:
            raise ExhaustedError(f"{what} would pass a shard's limit of {MAX_SHARD_ROWS}")
        self._budget.claim(more * self._row_bytes, what)
        try:
            self._records.reserve(rows)
            self._nodes.reserve(rows)
            self._heads.reserve(2 * rows + 1)
            if self._order:
                self._order.reserve(rows + 1)
        except OSError as error:
            self._budget.claim(-more * self._row_bytes, what)
            raise ExhaustedError(f"{what} failed: {error.strerror}") from None

    def scan(self, part: int, parts: int) -> Array:
        """The ids of one part. An id is in the same part whatever happens to the store."""
        heads, nodes, found = self._heads.array, self._nodes.array, self._rows // parts * 5 // 4
        while True:
            ids = np.empty(found, INT64)
            found = kernels.scan(heads, nodes, self._rows, part, parts, ids)
            if found <= len(ids):
                return ids[:found]

    def copy(self, slots: Array) -> Chunk:
        used = self._order.array[slots + 1, kernels.USED] if self._order else None
        return Chunk(self._nodes.array[slots, kernels.ID], self.records.take(slots, axis=0), used)

    def load(self, chunks: Iterable[Chunk], last_uses: Array | None) -> None:
        """Fill an empty store with copies. Past the limit, it keeps the most recently used.

        `last_uses` is the `used` of all chunks end to end, if the store evicts.
        """
        cutoff = 0
        if last_uses is not None and self.limit is not None and len(last_uses) > self.limit:
            cutoff = np.partition(last_uses, -self.limit - 1)[-self.limit - 1]
        for ids, values, used in chunks:
            kept = slice(None) if used is None else used > cutoff
            slots, _ = self.use(ids[kept])
            self.records[slots] = values[kept]
        if self._order and last_uses is not None and self._rows:
            times = last_uses[last_uses > cutoff]  # by slot
            self._touch(np.argsort(times, kind="stable"))
            self._order.array[1 : self._rows + 1, kernels.USED] = times
            self.clock = int(times.max())
