"""A shard's tables in a checkpoint: streamed out while training goes on, and streamed back in."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pserver.checkpoints.directory import Checkpoint, DivergedError
from pserver.checkpoints.manifest import Lineage, TableEntry
from pserver.storage.tables.history import History, SavedHistory
from pserver.storage.tables.registry import Tables
from pserver.storage.tables.snapshot import Chunk, Snapshot, rows_in_a_chunk
from pserver_proto.files.tensor_files import Shapes, TensorFile, create_tensor_file
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, FLOAT64, INT64, Array, DType, all_finite

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table

_EVERYWHERE = Place(0, 1)


def _tensor_name(table: str, store: str, column: str) -> str:
    return f"{store}/{column}/{table}"


def _shapes(entries: Iterable[TableEntry]) -> Shapes:
    shapes: dict[str, tuple[DType, tuple[int, ...]]] = {}
    for entry in entries:
        for store, layout in entry.layouts.items():
            rows: tuple[int, ...] = (entry.sizes[store],)
            columns = {"ids": (INT64, rows), "values": (FLOAT32, (*rows, *layout.record))}
            columns |= {"used": (INT64, rows)} if layout.is_ordered else {}
            columns |= {"idle": (FLOAT64, rows)} if layout.is_timed else {}
            if entry.lineage and store == "rows":
                columns |= {"stamps": (INT64, rows), "removed": (INT64, (entry.lineage.logged,))}
            shapes |= {_tensor_name(entry.spec.name, store, c): kind for c, kind in columns.items()}
    return shapes


def _with_states(records: Array, held: Sequence[str], wanted: Sequence[str]) -> Array:
    """Only the buffer of an unused momentum can be lacking, and that is zeros."""
    if held == wanted:
        return records
    result = np.zeros((len(records), 1 + len(wanted), records.shape[2]), FLOAT32)
    result[:, 0] = records[:, 0]
    for array, state in enumerate(wanted, 1):
        if state in held:
            result[:, array] = records[:, 1 + held.index(state)]
    return result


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

    def __init__(self, format: int) -> None:
        self.entries: list[TableEntry] = []
        self.dropped: tuple[TableSpec, ...] = ()
        self._format = format
        self._stores: list[_Copied] = []
        self._removed: dict[str, Array] = {}
        self._open = ExitStack()

    def take(self, tables: Tables) -> None:
        self.dropped = tuple(tables.dropped.values())
        for table in tables:
            table.require_rows()
            snapshots, rows = self._open.enter_context(table.snapshots()), table.rows
            sizes = {store: snapshot.rows for store, snapshot in snapshots.items()}
            entry = TableEntry.in_format_1(table.spec, table.steps, sizes)
            if self._format > 1:
                ends, removals, removed = rows.history.save(rows.stamp)
                self._removed[table.spec.name] = removed
                lineage = Lineage(ends, removals, len(removed))
                entry = entry._replace(states=rows.layout.states, lineage=lineage)
            self.entries.append(entry)
            for store, snapshot in snapshots.items():
                states = table.stores[store].layout.states
                self._stores.append(_Copied(table, entry, store, states, snapshot))

    def write(self, path: Path) -> None:
        with create_tensor_file(path, _shapes(self.entries)) as file, closing(self):
            # Tables take turns, since each gathers a backlog while it waits.
            writers = [_write(file, copied) for copied in self._stores]
            while writers:
                writers = [writer for writer in writers if next(writer, False)]
            for name, ids in self._removed.items():
                file.write(_tensor_name(name, "rows", "removed"), 0, ids)

    def close(self) -> None:
        self._open.close()


def _write(file: TensorFile, copied: _Copied) -> Iterator[bool]:
    table, entry, store, states, snapshot = copied
    written, saved_states = 0, entry.layouts[store].states
    while chunks := table.take(snapshot):
        for chunk in chunks:
            if not all_finite(chunk.values.reshape(-1)):
                raise DivergedError(f"table {entry.spec.name}")
            values = _with_states(chunk.values, states, saved_states)
            for column, array in chunk._replace(values=values)._asdict().items():
                if (name := _tensor_name(entry.spec.name, store, column)) in file.entries:
                    file.write(name, written * math.prod(array.shape[1:]), array)
            written += len(chunk.ids)
        yield True


class _Piece(NamedTuple):
    """Rows start:stop of one saved store, of which the reader wants `mine`."""

    file: TensorFile
    entry: TableEntry
    store: str
    start: int
    stop: int
    mine: Array | slice = slice(None)

    def read(self, column: str, default: Array | None = None) -> Array:
        name = _tensor_name(self.entry.spec.name, self.store, column)
        if default is not None and name not in self.file.entries:
            return default[self.mine]
        shape = self.file.entries[name].shape[1:]
        width = math.prod(shape)
        values = self.file.read(name, self.start * width, self.stop * width)
        chosen: Array = values.reshape(self.stop - self.start, *shape)[self.mine]
        return chosen

    def records(self, states: Sequence[str]) -> Array:
        return _with_states(self.read("values"), self.entry.layouts[self.store].states, states)

    def last_uses(self) -> Array:
        return self.read("used", np.arange(self.start, self.stop) + 1)


class TablesReader:
    """Reads the rows of any shard from a checkpoint, however many shards wrote it.

    A table may have been altered since, or while its shards wrote their files.
    """

    def __init__(self, checkpoint: Checkpoint, stack: ExitStack) -> None:
        self._shards = len(checkpoint.manifest.shards)
        self._saved: dict[str, dict[int, tuple[TensorFile, TableEntry]]] = {}  # by name and shard
        for index, shard in enumerate(checkpoint.manifest.shards):
            if shard.rows:
                file = checkpoint.open(shard.rows, _shapes(shard.tables), stack)
                for entry in shard.tables:
                    self._saved.setdefault(entry.spec.name, {})[index] = file, entry

    def _parts(self, spec: TableSpec) -> dict[int, tuple[TensorFile, TableEntry]]:
        saved = self._saved.get(spec.name, {})
        return {index: part for index, part in saved.items() if spec.keeps_rows_of(part[1].spec)}

    def count(self, spec: TableSpec) -> int:
        return sum(entry.sizes["rows"] for _, entry in self._parts(spec).values())

    def weights(self, spec: TableSpec) -> Iterator[tuple[Array, Array]]:
        """Ids and rows."""
        pieces = self._pieces(spec, "rows", _EVERYWHERE)
        return ((piece.read("ids"), piece.read("values")[:, 0]) for piece in pieces)

    def fill(self, table: "Table", *, keeps_history: bool) -> None:
        """Load a new table. `keeps_history` says that its shard has lost nothing since."""
        spec, place, parts = table.spec, table.place, self._parts(table.spec)
        own = parts.get(place.shard) if self._shards == place.shards else None
        entries = [entry for _, entry in ([own] if own else parts.values())]
        table.steps = max((entry.steps for entry in entries), default=0)
        if spec.optimizer and self._has_momentum(table):
            table.rows.widen(spec.optimizer.variants[-1].row_states)
        stamp = max([1, *(entry.lineage.stamp for entry in entries if entry.lineage)])
        for key, store in table.stores.items():
            last_uses = None
            if store.layout.is_ordered:
                pieces = self._pieces(spec, key, place)
                last_uses = np.concatenate([np.empty(0, INT64), *map(_Piece.last_uses, pieces)])
            table.load(key, self._chunks(table, key), last_uses, stamp)
        if keeps_history and own:
            _continue_history(table, *own)

    def _has_momentum(self, table: "Table") -> bool:
        """Whether pushes have brought a momentum that the table's optimizer lacks."""
        held = table.rows.layout.states
        for piece in self._pieces(table.spec, "rows", table.place, without=held):
            others = [state for state in piece.entry.states if state not in held]
            if piece.records(others)[:, 1:].view(np.int32).any():  # -0.0 shows a use
                return True
        return False

    def _chunks(self, table: "Table", store: str) -> Iterator[Chunk]:
        layout = table.stores[store].layout
        for piece in self._pieces(table.spec, store, table.place):
            count = piece.stop - piece.start
            yield Chunk(
                piece.read("ids"),
                piece.records(layout.states),
                piece.read("stamps", np.ones(count, INT64)),
                piece.last_uses() if layout.is_ordered else None,
                piece.read("idle", np.zeros(count)) if layout.is_timed else None,
            )

    def _pieces(
        self, spec: TableSpec, store: str, place: Place, without: Sequence[str] | None = None
    ) -> Iterator[_Piece]:
        """Those with rows of `place`; with `without`, only if they have other states than those."""
        resharded = self._shards != place.shards
        for index, (file, entry) in self._parts(spec).items():
            if store not in entry.sizes or not (resharded or index == place.shard):
                continue
            if without is not None and set(entry.states) <= set(without):
                continue
            rows, size = entry.sizes[store], rows_in_a_chunk(entry.layouts[store].record)
            for start in range(0, rows, size):
                piece = _Piece(file, entry, store, start, min(start + size, rows))
                if resharded and place.shards > 1:
                    owners = shards_of_rows(piece.read("ids"), place.shards)
                    piece = piece._replace(mine=owners == place.shard)
                yield piece


def _continue_history(table: "Table", file: TensorFile, entry: TableEntry) -> None:
    if (lineage := entry.lineage) and len(table.rows) == entry.sizes["rows"]:
        removed = file.read(_tensor_name(entry.spec.name, "rows", "removed"), 0, lineage.logged)
        saved = SavedHistory(lineage.ends, lineage.removals, removed)
        table.rows.history = History.continuing(saved)
