"""Records of float32 under 64-bit ids, in memory that grows smoothly or stays under a limit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.tables import kernels
from pserver.storage.tables.growing import Growing
from pserver.storage.tables.history import History
from pserver.storage.tables.snapshot import Chunk, Delta, Snapshot, StoreMark, rows_in_a_chunk
from pserver_proto.errors import ExhaustedError
from pserver_proto.limits import MAX_SHARD_ROWS
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import Layout
from pserver_proto.model.tensors import FLOAT32, FLOAT64, INT64, Array

# (ids, slots, records): gives new rows their first records
Fill = Callable[[Array, Array, Array], None]

_ANY_CLOCK = (1 << 63) - 1
_REMEDY = ", or give a table max_rows or a ttl with alter_table"


@dataclass
class Tally:
    """How many rows have come, and how many have gone because of the limit and of their age."""

    admissions: int = 0
    evictions: int = 0
    expiries: int = 0


def distinct(ids: Array) -> Array:
    firsts = np.empty_like(ids)
    kernels.first_positions(ids, firsts)
    chosen: Array = ids[firsts == np.arange(len(ids))]
    return chosen


def whole(items: Array) -> Array:
    """The bounds that give all items to one store."""
    return np.array([0, len(items)])


class RowStore:
    """Not thread-safe. Ids are flat, contiguous int64. `StoreGroup` reads and changes the rows.

    Rows fill the slots from 0 to len(self). At its `limit`, if it has one, a new row takes the slot
    of the row unused for longest.
    """

    def __init__(
        self, what: str, layout: Layout, fill: Fill, limit: int | None, budget: Budget
    ) -> None:
        self.layout, self.limit, self.fill = layout, limit, fill
        self.history, self.tally = History(), Tally()
        self.snapshots: list[Snapshot] = []  # each copies a row before the row changes
        self._what, self._budget = what, budget
        self._fields = np.zeros(kernels.FIELDS, INT64)
        self.address: int = self._fields.__array_interface__["data"][0]
        self._alone = np.array([self.address])
        self._records, self._stamps = Growing(FLOAT32, *layout.record), Growing(INT64)
        self._heads, self._nodes = Growing(np.int32), Growing(INT64, 2)
        self._heads.array[0] = -1
        self._order = Growing(INT64, 3) if layout.is_ordered else None
        self._times = Growing(FLOAT64) if layout.is_timed else None
        self._reserve(0)

    def __len__(self) -> int:
        return int(self._fields[kernels.ROWS])

    @property
    def stamp(self) -> int:
        """That of the latest change."""
        return int(self._fields[kernels.STAMP])

    @property
    def clock(self) -> int:
        """That of the latest use."""
        return int(self._fields[kernels.CLOCK])

    def advance_clock(self, least: int) -> None:
        self._fields[kernels.CLOCK] = max(self.clock, least)

    @property
    def stored_bytes(self) -> int:
        return len(self) * self.layout.row_bytes

    @property
    def records(self) -> Array:
        """The records by slot. Keep no view while rows are added."""
        return self._records.array

    # Memory

    def _arrays(self, rows: int) -> list[tuple[Growing, int]]:
        """Each with the length that it needs."""
        by_slot = [self._records, self._stamps, self._nodes, self._times]
        pairs = [
            *((a, rows) for a in by_slot),
            (self._heads, 2 * rows + 1),
            (self._order, rows + 1),
        ]
        return [(array, length) for array, length in pairs if array]

    def _reserve(self, rows: int) -> None:
        try:
            for array, length in self._arrays(rows):
                array.reserve(length)
        except OSError as error:
            raise ExhaustedError(f"{self._what} cannot grow: {error.strerror}") from None
        finally:
            arrays = self._heads, self._nodes, self._records, self._stamps, self._order, self._times
            self._fields[: kernels.WIDTH] = [array.address if array else 0 for array in arrays]
            self._fields[kernels.WIDTH] = math.prod(self.layout.record)
            self._room = min(len(array.array) - length for array, length in self._arrays(0))
            self._room = min(self._room, (len(self._heads.array) - 1) // 2)

    def expect(self, rows: int) -> None:
        """Take the page faults for so many rows now."""
        self._reserve(rows)
        for array, length in self._arrays(rows):
            array.touch(length)

    def _make_room(self, more: int) -> None:
        rows, what = len(self) + more, f"adding {more} rows to {self._what}"
        if rows > MAX_SHARD_ROWS:
            raise ExhaustedError(f"{what} would pass a shard's limit of {MAX_SHARD_ROWS}")
        if rows > self._room:
            self._reserve(rows)
        self._budget.claim(more * self.layout.row_bytes, what, _REMEDY)

    def move_to(self, budget: Budget) -> None:
        """Count towards another budget from now on, whatever its limit."""
        self._budget.count(-self.stored_bytes)
        budget.count(self.stored_bytes)
        self._budget = budget

    def widen(self, states: tuple[str, ...]) -> None:
        """Add arrays of state after the present ones. They start at zero."""
        rows, narrow, layout = len(self), self._records, self.layout._replace(states=states)
        wide, size = Growing(FLOAT32, *layout.record), rows_in_a_chunk(layout.record)
        wide.reserve(rows)
        what = f"giving {self._what} its {states[-1]}"
        self._budget.claim(rows * layout.row_bytes - self.stored_bytes, what)
        for start in reversed(range(0, rows, size)):  # so that the two are never both whole
            part = slice(start, min(start + size, rows))
            wide.array[part, : self.layout.record[0]] = narrow.array[part]
            narrow.release(start)
        self._records, self.layout = wide, layout
        self._reserve(rows)

    def keep_uses(self, *, is_ordered: bool, is_timed: bool, now: float) -> None:
        """Start or stop keeping the order and the times of use. No snapshot may be open.

        A new order is that of the rows' latest changes, and a new time is `now`.
        """
        before, earlier, rows = self.stored_bytes, self.layout, len(self)
        self._order = (self._order or Growing(INT64, 3)) if is_ordered else None
        self._times = (self._times or Growing(FLOAT64)) if is_timed else None
        self.layout = earlier._replace(is_ordered=is_ordered, is_timed=is_timed)
        self._budget.count(self.stored_bytes - before)
        self._reserve(rows)
        if is_ordered and not earlier.is_ordered:
            self._touch(np.argsort(self._stamps.array[:rows], kind="stable"), now)
        if self._times and not earlier.is_timed:
            self._times.array[:rows] = now

    # Adding and removing rows

    def find(self, ids: Array) -> Array:
        """Each id's slot, or -1."""
        slots = np.empty_like(ids)
        kernels.find(self._alone, whole(ids), ids, slots, np.empty(1, INT64))
        return slots

    def preserve(self, slots: Array) -> None:
        for snapshot in self.snapshots:
            snapshot.preserve(slots)

    def _touch(self, slots: Array, now: float) -> None:
        kernels.touch(self._alone, whole(slots), slots, now)

    def add(self, ids: Array, unused_since: int, now: float) -> Array:
        """Create rows for distinct, absent ids, and return the slots of those that fit.

        It evicts no row that was used after the clock `unused_since`. If memory is full, it raises
        and creates no row.
        """
        rows = len(self)
        more = len(ids) if self.limit is None else min(len(ids), max(0, self.limit - rows))
        self._make_room(more)
        slots = np.arange(rows, rows + len(ids), dtype=INT64)
        if more < len(ids):
            evictions = kernels.oldest(self.address, unused_since, math.inf, slots[more:])
            ids, slots = ids[: more + evictions], slots[: more + evictions]
            self.history.note_removals(self._nodes.array[slots[more:], kernels.ID])
            self.tally.evictions += evictions
        self.preserve(slots)
        kernels.add(self.address, ids, slots, more, now)
        self.fill(ids, slots, self.records)
        self.tally.admissions += len(ids)
        return slots

    def oldest(self, count: int, unused_since: float = math.inf) -> Array:
        """The slots of up to `count` rows that have been unused for longest."""
        slots = np.empty(count, INT64)
        return slots[: kernels.oldest(self.address, _ANY_CLOCK, unused_since, slots)]

    def remove(self, slots: Array) -> None:
        """Slots may repeat or be negative. Other rows may move to lower slots."""
        if not len(slots := np.unique(slots[slots >= 0])):
            return
        rows = len(self) - len(slots)
        self.preserve(np.concatenate([slots, np.arange(rows, len(self))]))
        self.history.note_removals(self._nodes.array[slots, kernels.ID])
        kernels.remove(self.address, slots)
        self._budget.count(-len(slots) * self.layout.row_bytes)
        for array, length in self._arrays(rows):
            array.release(length)

    # Listing and copying rows

    def scan(self, part: int, parts: int) -> Array:
        """The ids of one part. An id is in the same part whatever happens to the store."""
        found = len(self) // parts * 5 // 4
        while True:
            ids = np.empty(found, INT64)
            found = kernels.scan(self.address, part, parts, ids)
            if found <= len(ids):
                return ids[:found]

    def changed(self, since: int, start: int, stop: int, most: int) -> tuple[Array, int]:
        """The highest slots of start:stop with a stamp above `since`, and the search's end."""
        slots = np.empty(most, INT64)
        count, end = kernels.changed(self.address, since, start, min(stop, len(self)), slots)
        return slots[:count], end

    def ids_at(self, slots: Array) -> Array:
        ids: Array = self._nodes.array[slots, kernels.ID]
        return ids

    def copy(self, slots: Array, arrays: int, now: float) -> Chunk:
        """With the first `arrays` of each record."""
        return Chunk(
            self.ids_at(slots),
            self.records.take(slots, axis=0)[:, :arrays],
            self._stamps.array[slots],
            self._order.array[slots + 1, kernels.USED] if self._order else None,
            now - self._times.array[slots] if self._times else None,
            slots,
        )

    def mark(self) -> StoreMark:
        return StoreMark(self.history.id, self.stamp, self.clock, self.history.removals)

    def since(self, mark: StoreMark) -> Delta | None:
        """None if that is not known."""
        removed, rows = self.history.removed_after(mark.removals), len(self)
        if removed is None or mark.history != self.history.id:
            return None
        unchanged = self._stamps.array[:rows] <= mark.stamp
        if self._order:
            unchanged &= self.last_uses() <= mark.clock
        return Delta(unchanged, removed)

    def drain(self, now: float, place: Place) -> Iterator[Chunk]:
        """The rows that live at `place`. Memory is freed as they go, and the store takes no call
        afterwards."""
        size, arrays = rows_in_a_chunk(self.layout.record), self.layout.record[0]
        for start in reversed(range(0, len(self), size)):
            ids = self._nodes.array[start : min(start + size, len(self)), kernels.ID]
            staying = np.flatnonzero(shards_of_rows(ids, place.shards) == place.shard)
            yield self.copy(start + staying, arrays, now)
            for array, length in self._arrays(start):
                array.release(length)

    # Taking copies of rows. Until `end_filling`, the store takes no other call but `remove`.

    def merge(self, chunk: Chunk, now: float, *, are_new: bool) -> None:
        """Add or replace rows with distinct ids, whatever the limit."""
        slots = np.full(len(chunk.ids), -1) if are_new else self.find(chunk.ids)
        absent = np.flatnonzero(slots < 0)
        self._make_room(len(absent))
        slots[absent] = np.arange(len(self), len(self) + len(absent))
        kernels.add(self.address, chunk.ids[absent], slots[absent], len(absent), now)
        self._set(chunk, slots, now)

    def _set(self, chunk: Chunk, slots: Array, now: float) -> None:
        self.records[slots], self._stamps.array[slots] = chunk.values, chunk.stamps
        if self._order and chunk.used is not None:  # 0 would mean that the row is not in the list
            self._order.array[slots + 1, kernels.USED] = np.maximum(chunk.used, 1)
        if self._times and chunk.idle is not None:
            self._times.array[slots] = now - chunk.idle

    def last_uses(self) -> Array:
        """By slot, of an ordered store. It is a view."""
        assert self._order
        return self._order.array[1 : len(self) + 1, kernels.USED]

    def end_filling(self, stamp: int, *, by_clocks: bool = False) -> None:
        """Put the rows in their order of use. `by_clocks` ignores their times, in which the copies
        of a shard differ.

        Clocks from several shards may repeat or go against the times, so some are raised.
        """
        self._fields[kernels.STAMP], rows = stamp, len(self)
        if not self._order or not rows:
            return
        times = self._times.array[:rows].copy() if self._times else None
        own = self.last_uses().copy()
        keys = [own] if times is None or by_clocks else [own, times]
        slots, ranks = np.lexsort(keys), np.arange(rows)
        self._touch(slots, 0)
        rising = np.maximum.accumulate(own[slots] - ranks) + ranks
        self._order.array[slots + 1, kernels.USED], self._fields[kernels.CLOCK] = rising, rising[-1]
        if self._times:
            self._times.array[:rows] = times

    def place(self, chunk: Chunk, rows: int, now: float) -> None:
        """In place of `merge`: put some of another store's `rows` at the slots that they have
        there. Once all are there, `end_placing` follows."""
        assert chunk.slots is not None
        self._reserve(rows)
        self._budget.count(len(chunk.ids) * self.layout.row_bytes)
        kernels.add(self.address, chunk.ids, chunk.slots, len(chunk.ids), now)
        self._set(chunk, chunk.slots, now)

    def end_placing(self, stamp: int, clock: int) -> None:
        self.end_filling(stamp, by_clocks=True)
        self._fields[kernels.CLOCK] = clock


class StoreGroup:
    """Distinct stores of one width, which each kernel call serves together.

    The k-th takes the ids or slots from bounds[k] to bounds[k + 1].
    """

    def __init__(self, stores: list[RowStore], bounds: Array) -> None:
        self._stores, self._bounds = stores, bounds
        self._addresses = np.array([store.address for store in stores])

    def _part(self, k: int) -> slice:
        return slice(self._bounds[k], self._bounds[k + 1])

    def find(self, ids: Array) -> tuple[Array, list[int]]:
        """Each id's slot or -1, and the numbers of the stores that lack any."""
        slots, lacking = np.empty_like(ids), np.empty_like(self._addresses)
        count = kernels.find(self._addresses, self._bounds, ids, slots, lacking)
        return slots, lacking[:count].tolist()

    def use(self, ids: Array, now: float, admitted: dict[int, Array]) -> tuple[Array, list[int]]:
        """`find`, after creating the absent ids. A store in `admitted` creates only those there.

        A call never evicts a row that it returns, so with more ids than the limit some stay absent.
        """
        slots, lacking = self.find(ids)
        for k in [k for k, store in enumerate(self._stores) if store.snapshots]:
            self._stores[k].preserve(slots[self._part(k)])
        kernels.touch(self._addresses, self._bounds, slots, now)
        for k in lacking:
            store, part = self._stores[k], self._part(k)
            if len(new := admitted[k] if k in admitted else ids[part][slots[part] < 0]):
                store.add(distinct(new), store.clock - (part.stop - part.start), now)
        return self.find(ids) if lacking else (slots, lacking)

    def read(self, ids: Array, slots: Array, lacking: list[int], out: Array) -> None:
        """Copy the weights. An absent id has those that it would start with."""
        kernels.gather(self._addresses, self._bounds, slots, out)
        for k in lacking:
            part = self._part(k)
            absent = part.start + np.flatnonzero(slots[part] < 0)
            self._stores[k].fill(ids[absent], absent, out[:, None])

    def stamp(self, slots: Array) -> Array:
        """Call it before changing slots from `use`. Returns their records' addresses, or 0."""
        addresses = np.empty_like(slots)
        kernels.stamp(self._addresses, self._bounds, slots, addresses)
        return addresses

    def write(self, ids: Array, values: Array, now: float) -> None:
        kernels.scatter(self.stamp(self.use(ids, now, {})[0]), values)
