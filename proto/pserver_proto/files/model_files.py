"""A model file: every parameter under its own name, and two tensors for each table."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, bytes_moved
from pserver_proto.files.tensor_files import Shapes, create_tensor_file
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from pserver_proto.progress import Work, showing

_TABLES = "pserver.tables"  # a key of the metadata


class FirstValues(NamedTuple):
    """What decides the values of a table's absent ids."""

    seed: int
    init_std: float


def noted_first_values(metadata: Mapping[str, str], path: Location) -> dict[str, FirstValues]:
    """By table. A file of release 0.1.0 has none."""
    try:
        noted = json.loads(metadata.get(_TABLES, "{}"))
        return {
            name: FirstValues(*map(own.get, FirstValues._fields)) for name, own in noted.items()
        }
    except (ValueError, AttributeError, RecursionError):
        raise InvalidArgumentError(f"the metadata {_TABLES} of {path} is damaged") from None


def table_tensors(table: str) -> tuple[str, str]:
    """The names of the tensors that hold a table's ids and its values."""
    return f"{table}/ids", f"{table}/values"


def table_of(tensor: str, tensors: Container[str]) -> str | None:
    """The table that `tensor` belongs to, if `tensors` has both of that table's names."""
    table = tensor.rpartition("/")[0]
    pair = table_tensors(table)
    return table if tensor in pair and all(name in tensors for name in pair) else None


def model_shapes(parameters: Iterable[ParameterSpec], rows: Mapping[TableSpec, int]) -> Shapes:
    shapes = {spec.name: (spec.dtype, spec.shape) for spec in parameters}
    for table, count in rows.items():
        ids, values = table_tensors(table.name)
        if taken := shapes.keys() & {ids, values}:
            raise InvalidArgumentError(
                f"table {table.name} and parameter {taken.pop()} would share a name in the file"
            )
        shapes |= {ids: (INT64, (count,)), values: (FLOAT32, (count, table.dim))}
    return shapes


def write_model(
    path: Location,
    parameters: Iterable[ParameterSpec],
    pieces: Iterable[tuple[str, int, Array]],
    row_counts: Mapping[TableSpec, int],
    rows: Iterable[tuple[TableSpec, Array, Array]],
) -> None:
    """Each piece is a parameter's name, a flat offset, and values. `rows` has batches of a table's
    ids and rows, and is read after the pieces."""
    noted = {table.name: FirstValues(table.seed, table.init_std)._asdict() for table in row_counts}
    metadata = {_TABLES: json.dumps(noted)} if noted else None
    shapes, written, work = model_shapes(parameters, row_counts), Counter[str](), Work()
    with (
        showing(f"saving {path.name}", work.read),
        create_tensor_file(path, shapes, metadata, work) as file,
    ):
        work.begin(bytes_moved(path, file.header.file_size))
        for name, start, values in pieces:
            file.write(name, start, values)
        for table, ids, values in rows:
            ids_name, values_name = table_tensors(table.name)
            file.write(ids_name, written[table.name], ids)
            file.write(values_name, written[table.name] * table.dim, values)
            written[table.name] += len(ids)
