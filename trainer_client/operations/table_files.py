"""Tables in a model's safetensors file, a few megabytes at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location
from pserver_proto.files.saved_models import SavedModel
from pserver_proto.model.placement import shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from trainer_client.operations.tables import Tables
from trainer_client.rows import Rows, as_rows

_BATCH_BYTES = 8 << 20


def _batches(spec: TableSpec, rows: int) -> Iterator[tuple[int, int]]:
    size = _BATCH_BYTES // (spec.dim * FLOAT32.itemsize + 4 * INT64.itemsize)
    return ((start, min(start + size, rows)) for start in range(0, rows, size))


class IdSpool:
    """The ids of all tables, kept in `scratch`, since a file's header must count them first."""

    def __init__(self, tables: Tables, scratch: IO[bytes]) -> None:
        self._tables, self._scratch = tables, scratch
        self.row_counts: dict[TableSpec, int] = {}
        for table in tables.listed():
            size = sum(scratch.write(ids.tobytes()) for ids in tables.ids_of(table))
            self.row_counts[table.spec] = size // INT64.itemsize
        scratch.seek(0)

    def rows(self) -> Iterator[tuple[TableSpec, Array, Array]]:
        """Batches of ids and rows."""
        for spec, count in self.row_counts.items():
            for start, stop in _batches(spec, count):
                ids = np.frombuffer(self._scratch.read((stop - start) * INT64.itemsize), INT64)
                yield spec, ids, self._tables.read({spec.name: ids}, create=False)[spec.name]


class SavedTable(NamedTuple):
    """The tensors that hold a table. An nn.Embedding's has no `ids`, and its rows count from 0."""

    spec: TableSpec
    file: SavedModel
    path: Location
    ids: str | None
    values: str

    def batches(self) -> Iterator[Rows]:
        """Checked."""
        spec, file = self.spec, self.file
        for start, stop in _batches(spec, self._count()):
            ids = file.read(self.ids, start, stop) if self.ids else np.arange(start, stop)
            values = file.read(self.values, start * spec.dim, stop * spec.dim).reshape(-1, spec.dim)
            try:
                yield as_rows(ids, values, spec, "values")
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"in {self.path}, {error}") from None

    def _count(self) -> int:
        spec, values = self.spec, self.file.entries[self.values].shape
        ids = self.file.entries[self.ids].shape if self.ids else values[:1]
        if len(ids) != 1 or values != (*ids, spec.dim):
            raise InvalidArgumentError(
                f"table {spec.name} has a width of {spec.dim}, "
                f"but {self.path} has ids of shape {ids} and values of shape {values}"
            )
        if spec.max_rows is not None and ids[0] > spec.max_rows:
            raise InvalidArgumentError(
                f"table {spec.name} has max_rows={spec.max_rows}, but {self.path} has {ids[0]} "
                "rows; raise max_rows with alter_table, which can lower it again after the load"
            )
        return ids[0]

    def count_rows(self, shards: int) -> list[int]:
        """By shard. It reads all of the table, and raises unless that fits."""
        counts = np.zeros(shards, INT64)
        for ids, _ in self.batches():
            counts += np.bincount(shards_of_rows(ids, shards), minlength=shards)
        return [*map(int, counts)]


class TableLoad:
    """Making one checks the tables, and that the shards have room for them."""

    def __init__(self, tables: Tables, saved: Sequence[SavedTable]) -> None:
        self._tables, self._saved = tables, saved
        self._counts = {table.spec: table.count_rows(tables.shard_count) for table in saved}
        if saved:
            tables.require_room(self._counts, "with its new rows")

    def run(self) -> None:
        """Tables that shrink come first, since the others may need their room."""
        held = {table.spec.name: sum(table.rows) for table in self._tables.listed()}

        def grows(table: SavedTable) -> bool:
            return sum(self._counts[table.spec]) > held.get(table.spec.name, 0)

        for table in sorted(self._saved, key=grows):
            self._tables.replace(table.spec, self._counts[table.spec], table.batches)
