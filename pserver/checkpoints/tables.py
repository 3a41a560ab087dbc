"""A shard's tables on their way into a checkpoint, while training goes on."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from pserver.checkpoints.files import DataFile, Writer, bytes_of, may_extend
from pserver.checkpoints.manifest import DivergedError, FileRecord, Lineage, TableEntry
from pserver.storage.tables.filling import with_states
from pserver.storage.tables.registry import Tables
from pserver.storage.tables.snapshot import Delta, Snapshot
from pserver_proto.files.tensor_files import Shapes
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, FLOAT64, INT64, Array, DType, all_finite

if TYPE_CHECKING:
    from pserver.storage.tables.table import Mark, Table

_KIND = "rows"
REMOVED = "removed"
UPTIME = "uptime"  # in a file's metadata: the moment from which its idle times count


def tensor_name(table: str, store: str, column: str) -> str:
    return f"{store}/{column}/{table}"


def store_shapes(entry: TableEntry, store: str, rows: int) -> Shapes:
    """Without its removals."""
    layout, length = entry.layouts[store], (rows,)
    columns: dict[str, tuple[DType, tuple[int, ...]]] = {
        "ids": (INT64, length),
        "values": (FLOAT32, (rows, *layout.record)),
    }
    columns |= {"used": (INT64, length)} if layout.is_ordered else {}
    columns |= {"idle": (FLOAT64, length)} if layout.is_timed else {}
    columns |= {"stamps": (INT64, length)} if entry.lineage and store == "rows" else {}
    return {tensor_name(entry.spec.name, store, c): kind for c, kind in columns.items()}


class SavedTables(NamedTuple):
    """What a later copy must know of this one to hold only what has changed."""

    chain: tuple[FileRecord, ...]
    entries: dict[str, TableEntry]
    marks: dict[str, "Mark"]


class _Copied(NamedTuple):
    """One store of a table, on its way to the file."""

    table: "Table"
    entry: TableEntry
    store: str
    states: tuple[str, ...]  # in memory
    snapshot: Snapshot


class TablesCopy:
    """Tables at one instant. `take` copies no row, and is all that needs training to pause.

    Close it whatever happens, or training will come to wait for it.
    """

    def __init__(self, format: int, base: SavedTables | None) -> None:
        self.dropped: tuple[TableSpec, ...] = ()
        self.uptime = 0.0
        self._format, self._saved = format, base or SavedTables((), {}, {})
        self._stores: list[_Copied] = []
        self._shapes: dict[str, tuple[DType, tuple[int, ...]]] = {}
        self._removed: dict[str, Array] = {}  # by tensor
        self._open = ExitStack()

    def take(self, tables: Tables, uptime: float) -> None:
        self.dropped, self.uptime, base = tuple(tables.dropped.values()), uptime, self._saved
        entries = {table: self._entry_of(table) for table in tables}
        deltas = {table: table.since(base.marks.get(table.spec.name)) for table in entries}
        increment = sum(_size(entries[table], deltas[table]) for table in entries)
        whole = sum(_size(entry, None) for entry in entries.values())
        if not any(deltas.values()) or not may_extend(base.chain, increment, whole):
            deltas, base = dict.fromkeys(entries), SavedTables((), {}, {})
        self._saved = SavedTables(base.chain, {}, {})
        for table, entry in entries.items():
            name = table.spec.name
            first = base.entries[name].first if deltas[table] else len(base.chain)
            self._saved.entries[name] = entry._replace(first=first)
            self._saved.marks[name] = table.mark()
            self._add(table, entry, deltas[table])

    def _entry_of(self, table: "Table") -> TableEntry:
        with table.lock:
            table.require_rows()
        sizes, rows = {key: len(store) for key, store in table.stores.items()}, table.rows
        entry = TableEntry.in_format_1(table.spec, table.steps, sizes)
        if self._format == 1:
            return entry
        ends, removals, removed = rows.history.save(rows.stamp)
        lineage = Lineage(ends, removals, len(removed))
        return entry._replace(states=rows.layout.states, lineage=lineage)

    def _add(self, table: "Table", entry: TableEntry, deltas: Mapping[str, Delta] | None) -> None:
        if deltas and not any(delta.rows or len(delta.removed) for delta in deltas.values()):
            return
        removed = {store: delta.removed for store, delta in (deltas or {}).items()}
        if entry.lineage and not deltas:
            removed["rows"] = table.rows.history.save(0).removed
        for store, ids in removed.items():
            name = tensor_name(entry.spec.name, store, REMOVED)
            self._removed[name], self._shapes[name] = ids, (INT64, ids.shape)
        for store, snapshot in self._open.enter_context(table.snapshots(deltas)).items():
            states = table.stores[store].layout.states
            self._stores.append(_Copied(table, entry, store, states, snapshot))
            self._shapes |= store_shapes(entry, store, snapshot.rows)

    @property
    def size(self) -> int:
        return bytes_of(self._shapes)

    def write(self, writer: Writer) -> SavedTables:
        if not self._stores:
            return self._saved
        # It closes before the file does, so that training never waits for an upload.
        with (
            writer.create(_KIND, self._shapes, **{UPTIME: repr(self.uptime)}) as file,
            closing(self),
        ):
            # Tables take turns, since each gathers a backlog while it waits.
            writers = [_write(file, copied) for copied in self._stores]
            while writers:
                writers = [each for each in writers if next(each, False)]
            for name, ids in self._removed.items():
                file.append(name, ids)
        return self._saved._replace(chain=(*self._saved.chain, writer.records[_KIND]))

    def close(self) -> None:
        self._open.close()


def _size(entry: TableEntry, deltas: Mapping[str, Delta] | None) -> int:
    """The bytes of a table's changes, or else of all of it."""
    rows = {store: delta.rows for store, delta in deltas.items()} if deltas else entry.sizes
    removals = sum(delta.removed.nbytes for delta in (deltas or {}).values())
    return removals + sum(bytes_of(store_shapes(entry, *store)) for store in rows.items())


def _write(file: DataFile, copied: _Copied) -> Iterator[bool]:
    table, entry, store, states, snapshot = copied
    saved_states = entry.layouts[store].states
    while chunks := table.take(snapshot):
        for chunk in chunks:
            if not all_finite(chunk.values.reshape(-1)):
                raise DivergedError(f"table {entry.spec.name}")
            values = with_states(chunk.values, states, saved_states)
            for column, array in chunk._replace(values=values)._asdict().items():
                if (name := tensor_name(entry.spec.name, store, column)) in file.entries:
                    file.append(name, array)
        yield True
