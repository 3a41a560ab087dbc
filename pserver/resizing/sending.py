"""What leaves a shard in a resize, as Arrivals for the other shards."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from pserver.shard.shard import Shard
from pserver.storage.slab import Slab
from pserver.storage.tables.snapshot import Chunk
from pserver_proto.errors import OutdatedError
from pserver_proto.model.placement import shard_of, shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import Array
from pserver_proto.resize_pb2 import Arrival

if TYPE_CHECKING:
    from pserver.storage.tables.store import RowStore
    from pserver.storage.tables.table import Mark, Table

_BATCH_BYTES = 2 << 20


class _Batches:
    """Gathers small pieces for each shard."""

    def __init__(self, deliver: Callable[[int, Arrival], None]) -> None:
        self.sent_bytes, self._deliver = 0, deliver
        self._open: dict[int, tuple[Arrival, int]] = {}

    def to(self, shard: int, size: int) -> Arrival:
        """The one to add so many bytes to."""
        if shard in self._open and self._open[shard][1] + size > _BATCH_BYTES:
            self._deliver(shard, self._open.pop(shard)[0])
        arrival, held = self._open.get(shard) or (Arrival(), 0)
        self._open[shard], self.sent_bytes = (arrival, held + size), self.sent_bytes + size
        return arrival

    def flush(self) -> None:
        for shard, (arrival, _) in self._open.items():
            self._deliver(shard, arrival)


class Sender:
    """Remembers what it has sent. `tables` are the definitions that the new shards will have."""

    def __init__(self, shard: Shard, shards: int, tables: Mapping[str, TableSpec]) -> None:
        self._shard, self._shards, self._tables = shard, shards, tables
        self._changes: dict[Slab, int] = {}
        self._marks: dict[str, Mark] = {}
        self._logging: list[RowStore] = []
        self._is_first = True

    def send(self, deliver: Callable[[int, Arrival], None], *, is_last: bool) -> int:
        """Returns the bytes. Slabs go only first and last, since most change with every step."""
        batches, shard = _Batches(deliver), self._shard
        self._require_same_tables()
        if self._is_first:
            shard.work.begin(shard.budget.used)
        for table in shard.tables:
            if self._tables[table.spec.name].keeps_rows_of(table.spec):
                self._send_table(table, batches)
        for slab in shard.model.slabs if self._is_first or is_last else ():
            if self._changes.get(slab) != slab.changes:
                self._send_slab(slab, batches)
        batches.flush()
        self._is_first = False
        return batches.sent_bytes

    def close(self) -> None:
        self._shard.work.begin(0)
        for store in self._logging:
            store.history.log_all(False)

    def _require_same_tables(self) -> None:
        tables = self._shard.tables
        for spec in [*(table.spec for table in tables), *tables.dropped.copy().values()]:
            if (
                spec.name not in self._tables
                or spec.generation > self._tables[spec.name].generation
            ):
                raise _outdated(spec)
        for load in self._shard.loads:
            raise _outdated(load.table.spec)

    def _send_slab(self, slab: Slab, batches: _Batches) -> None:
        with slab.changing("copy"):
            self._changes[slab], copies = slab.changes, slab.copy_blocks()
        for block, (slots, writes) in copies.items():
            self._shard.work.add(size := sum(values.nbytes for values in slots.values()))
            home = shard_of(block.spec.name, block.number, self._shards)
            if home != self._shard.place.shard:
                contents = {slot: values.tobytes() for slot, values in slots.items()}
                named = {"name": block.spec.name, "number": block.number, "writes": writes}
                batches.to(home, size).blocks.add(slots=contents, **named)

    def _send_table(self, table: "Table", batches: _Batches) -> None:
        name = table.spec.name
        with table.changes_since(self._marks.get(name)) as (mark, deltas, snapshots):
            if name in self._marks and deltas is None:
                raise _outdated(table.spec)
            self._marks[name], stores = mark, table.stores
            if deltas is None:
                self._logging += stores.values()
            # Stores take turns, since each gathers a backlog while it waits.
            states = {key: stores[key].layout.states for key in snapshots}
            for key, delta in (deltas or {}).items():
                for home, rows in self._leaving(delta.removed):
                    removed = delta.removed[rows].tobytes()
                    batches.to(home, len(removed)).rows.add(table=name, store=key, removed=removed)
            while taken := [(k, c) for k, each in snapshots.items() for c in table.take(each)]:
                for key, chunk in taken:
                    self._shard.work.add(len(chunk.ids) * stores[key].layout.row_bytes)
                    own = Arrival.Rows(
                        table=name, store=key, states=states[key], are_new=not deltas
                    )
                    self._send_chunk(chunk._replace(slots=None), own, batches)

    def _send_chunk(self, chunk: Chunk, heading: Arrival.Rows, batches: _Batches) -> None:
        for home, rows in self._leaving(chunk.ids):
            columns = {k: a for k, a in chunk.select(rows)._asdict().items() if a is not None}
            added = batches.to(home, sum(column.nbytes for column in columns.values())).rows.add()
            added.CopyFrom(heading)
            for key, column in columns.items():
                added.columns[key] = column.tobytes()

    def _leaving(self, ids: Array) -> Iterator[tuple[int, Array]]:
        """Each other shard that gets any of them, with their positions."""
        homes = shards_of_rows(ids, self._shards)
        for home in np.flatnonzero(np.bincount(homes)).tolist():
            if home != self._shard.place.shard:
                yield home, np.flatnonzero(homes == home)


def _outdated(table: TableSpec) -> OutdatedError:
    return OutdatedError(f"table {table.name} was created, altered, dropped or loaded meanwhile")
