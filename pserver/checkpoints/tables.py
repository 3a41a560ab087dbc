"""A shard's tables in a checkpoint: streamed out while training goes on, and streamed back in."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pserver.checkpoints.directory import Checkpoint, DivergedError
from pserver.checkpoints.manifest import TableEntry
from pserver.storage.tables.snapshot import Chunk, Snapshot, rows_in_a_chunk
from pserver_proto.files.tensor_files import Shapes, TensorFile, create_tensor_file
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array, DType, all_finite

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


def _tensor_name(table: str, store: str, column: str) -> str:
    return f"{store}/{column}/{table}"


def _shapes(entries: Iterable[TableEntry]) -> Shapes:
    shapes: dict[str, tuple[DType, tuple[int, ...]]] = {}
    for spec, _, sizes in entries:
        for store, (record, evicts) in spec.stores.items():
            rows: tuple[int, ...] = (sizes[store],)
            shapes[_tensor_name(spec.name, store, "ids")] = INT64, rows
            shapes[_tensor_name(spec.name, store, "values")] = FLOAT32, (*rows, *record)
            if evicts:
                shapes[_tensor_name(spec.name, store, "used")] = INT64, rows
    return shapes


class TablesCopy:
    """Tables at one instant. `take` copies no row, and is all that needs training to pause.

    Close it whatever happens, or training will come to wait for it.
    """

    def __init__(self) -> None:
        self.entries: list[TableEntry] = []
        self._snapshots: list[tuple[Table, str, Snapshot]] = []
        self._open = ExitStack()

    def take(self, tables: Iterable["Table"]) -> None:
        for table in tables:
            snapshots = self._open.enter_context(table.snapshots())
            self._snapshots += [(table, *item) for item in snapshots.items()]
            sizes = {store: snapshot.rows for store, snapshot in snapshots.items()}
            self.entries.append(TableEntry(table.spec, table.steps, sizes))

    def write(self, path: Path) -> None:
        with create_tensor_file(path, _shapes(self.entries)) as file, closing(self):
            # Tables take turns, since each gathers a backlog while it waits.
            writers = [_write(file, *each) for each in self._snapshots]
            while writers:
                writers = [writer for writer in writers if next(writer, False)]

    def close(self) -> None:
        self._open.close()


def _write(file: TensorFile, table: "Table", store: str, snapshot: Snapshot) -> Iterator[bool]:
    written = 0
    while chunks := table.take(snapshot):
        for chunk in chunks:
            if not all_finite(chunk.values.reshape(-1)):
                raise DivergedError(f"table {table.spec.name}")
            for column, array in chunk._asdict().items():
                if array is not None:
                    start = written * math.prod(array.shape[1:])
                    file.write(_tensor_name(table.spec.name, store, column), start, array)
            written += len(chunk.ids)
        yield True


class TablesReader:
    """Reads the rows of any shard from a checkpoint, however many shards wrote it."""

    def __init__(self, checkpoint: Checkpoint, stack: ExitStack) -> None:
        self._files = [
            checkpoint.open(entry.rows, _shapes(entry.tables), stack) if entry.rows else None
            for entry in checkpoint.manifest.shards
        ]

    def count(self, spec: TableSpec) -> int:
        name = _tensor_name(spec.name, "rows", "ids")
        return sum(f.entries[name].size for f in self._files if f and name in f.entries)

    def chunks(self, spec: TableSpec, store: str, place: Place) -> Iterator[Chunk]:
        record, evicts = spec.stores[store]
        for read, mine in self._pieces(spec, store, place):
            values = read("values").reshape(-1, *record)
            yield Chunk(read("ids")[mine], values[mine], read("used")[mine] if evicts else None)

    def last_uses(self, spec: TableSpec, store: str, place: Place) -> Array:
        """`used` of all `chunks`, end to end."""
        pieces = [read("used")[mine] for read, mine in self._pieces(spec, store, place)]
        return np.concatenate([np.empty(0, INT64), *pieces])

    def _pieces(
        self, spec: TableSpec, store: str, place: Place
    ) -> Iterator[tuple["_Piece", Array | slice]]:
        """Runs of saved rows, and which of each belong to `place`."""
        resharded, ids = len(self._files) != place.shards, _tensor_name(spec.name, store, "ids")
        size = rows_in_a_chunk(spec.stores[store].record)
        for file in self._files if resharded else [self._files[place.shard]]:
            if file is None or ids not in file.entries:
                continue
            rows = file.entries[ids].size
            for start in range(0, rows, size):
                piece = _Piece(file, spec.name, store, start, min(start + size, rows))
                if resharded and place.shards > 1:
                    yield piece, shards_of_rows(piece("ids"), place.shards) == place.shard
                else:
                    yield piece, slice(None)


class _Piece(NamedTuple):
    """Rows start:stop of one store. Calling it reads a column of them, flat."""

    file: TensorFile
    table: str
    store: str
    start: int
    stop: int

    def __call__(self, column: str) -> Array:
        name = _tensor_name(self.table, self.store, column)
        width = math.prod(self.file.entries[name].shape[1:])
        return self.file.read(name, self.start * width, self.stop * width)
