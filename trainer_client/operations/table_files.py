"""Tables in a model's safetensors file, a few megabytes at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.model_files import table_tensors
from pserver_proto.files.saved_models import SavedModel
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from trainer_client.operations.tables import Tables
from trainer_client.rows import as_ids, as_rows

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
            size = sum(scratch.write(ids.tobytes()) for ids in tables.scan(table))
            self.row_counts[table.spec] = size // INT64.itemsize
        scratch.seek(0)

    def rows_of(self, spec: TableSpec) -> Iterator[tuple[Array, Array]]:
        """Batches of ids and rows. Tables must be read in the order of `row_counts`."""
        for start, stop in _batches(spec, self.row_counts[spec]):
            ids = np.frombuffer(self._scratch.read((stop - start) * INT64.itemsize), INT64)
            yield ids, self._tables.read(spec, ids, create=False)


def check(spec: TableSpec, file: SavedModel, path: Path) -> None:
    """Read all of a table from the file, and raise unless it fits."""
    ids, values = (file.entries[name].shape for name in table_tensors(spec.name))
    if len(ids) != 1 or values != (*ids, spec.dim):
        raise InvalidArgumentError(
            f"table {spec.name} has a width of {spec.dim}, "
            f"but {path} has ids of shape {ids} and values of shape {values}"
        )
    if spec.max_rows is not None and ids[0] > spec.max_rows:
        raise InvalidArgumentError(
            f"table {spec.name} has max_rows={spec.max_rows}, but {path} has {ids[0]} rows"
        )
    try:
        for batch in _read(spec, file):
            as_rows(*batch, spec, "values")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"in {path}, {error}") from None


def require_room(tables: Tables, specs: Iterable[TableSpec], file: SavedModel) -> None:
    def ids_of(spec: TableSpec) -> Iterator[Array]:
        name = table_tensors(spec.name)[0]
        for start, stop in _batches(spec, file.entries[name].size):
            yield as_ids(file.read(name, start, stop), spec)

    tables.require_room({spec: ids_of(spec) for spec in specs})


def load(tables: Tables, spec: TableSpec, file: SavedModel) -> None:
    tables.clear(spec)
    for batch in _read(spec, file):
        tables.write(spec, *batch)


def _read(spec: TableSpec, file: SavedModel) -> Iterator[tuple[Array, Array]]:
    ids, values = table_tensors(spec.name)
    for start, stop in _batches(spec, file.entries[ids].size):
        rows = file.read(values, start * spec.dim, stop * spec.dim).reshape(-1, spec.dim)
        yield file.read(ids, start, stop), rows
