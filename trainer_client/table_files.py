"""Tables in a model's safetensors file, a few megabytes at a time."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.table_specs import TableSpec
from pserver_proto.tensor_files import TensorFile
from pserver_proto.tensors import FLOAT32, INT64, Array
from trainer_client.rows import as_ids, as_rows
from trainer_client.tables import Tables

_BATCH_BYTES = 8 << 20


def _batches(spec: TableSpec, rows: int) -> Iterator[tuple[int, int]]:
    size = _BATCH_BYTES // (spec.dim * FLOAT32.itemsize + 4 * INT64.itemsize)
    return ((start, min(start + size, rows)) for start in range(0, rows, size))


class Census:
    """The ids of all tables. A file's header must count them first, so they wait in `spool`."""

    def __init__(self, tables: Tables, spool: IO[bytes]) -> None:
        self._tables, self._spool = tables, spool
        self.rows: dict[TableSpec, int] = {}
        for table in tables.listed():
            size = sum(spool.write(ids.tobytes()) for ids in tables.scan(table))
            self.rows[table.spec] = size // INT64.itemsize

    def write(self, file: TensorFile) -> None:
        self._spool.seek(0)
        for spec, rows in self.rows.items():
            ids_name, values_name = spec.file_tensors
            for start, stop in _batches(spec, rows):
                ids = np.frombuffer(self._spool.read((stop - start) * INT64.itemsize), INT64)
                values = self._tables.read(spec, ids, create=False)
                file.write(ids_name, start, ids)
                file.write(values_name, start * spec.dim, values)


@contextmanager
def take_census(tables: Tables, folder: Path) -> Iterator[Census]:
    with tempfile.TemporaryFile(dir=folder) as spool:
        yield Census(tables, spool)


def check(spec: TableSpec, file: TensorFile, path: Path) -> None:
    """Read all of a table from the file, and raise unless it fits."""
    ids, values = (file.entries[name].shape for name in spec.file_tensors)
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


def require_room(tables: Tables, specs: Iterable[TableSpec], file: TensorFile) -> None:
    def ids_of(spec: TableSpec) -> Iterator[Array]:
        name = spec.file_tensors[0]
        for start, stop in _batches(spec, file.entries[name].size):
            yield as_ids(file.read(name, start, stop), spec)

    tables.require_room({spec: ids_of(spec) for spec in specs})


def load(tables: Tables, spec: TableSpec, file: TensorFile) -> None:
    tables.clear(spec)
    for batch in _read(spec, file):
        tables.write(spec, *batch)


def _read(spec: TableSpec, file: TensorFile) -> Iterator[tuple[Array, Array]]:
    ids, values = spec.file_tensors
    for start, stop in _batches(spec, file.entries[ids].size):
        rows = file.read(values, start * spec.dim, stop * spec.dim).reshape(-1, spec.dim)
        yield file.read(ids, start, stop), rows
