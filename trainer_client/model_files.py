"""A job's weights and tables to and from one safetensors file, a few slabs at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pserver_proto.errors import InvalidArgumentError, PServerError, UnknownNameError
from pserver_proto.placement import SLAB_BYTES, Place
from pserver_proto.specs import ParameterSpec
from pserver_proto.table_specs import TableSpec, model_shapes, table_of
from pserver_proto.tensor_files import TensorFile, create_tensor_file, open_tensor_file
from pserver_proto.tensors import Array
from trainer_client import table_files
from trainer_client.arrays import cast
from trainer_client.catalog import Catalog, Fetch, Plan, Route
from trainer_client.initialiser import Initialiser
from trainer_client.payload import Call
from trainer_client.tables import Tables

_BATCH_BYTES = 32 << 20

Run = Callable[[list[list[Call]]], object]


class FileError(PServerError, OSError):
    pass


@contextmanager
def _file_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except PServerError:
        raise
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror}") from error


def _batches(plan: Plan, fetch: Fetch) -> Iterator[list[list[Call]]]:
    stops_each = max(1, _BATCH_BYTES // SLAB_BYTES // len(plan.stops))
    for first in range(0, max(map(len, plan.stops)), stops_each):
        yield [
            [stop.call(fetch, fetch) for stop in own[first : first + stops_each]]
            for own in plan.stops
        ]


def save(catalog: Catalog, tables: Tables, path: Path, pull: Run) -> None:
    specs = catalog.specs
    pieces: list[tuple[str, int, Array]] = []

    def make_room(name: str, start: int, stop: int) -> Array:
        pieces.append((name, start, np.empty(stop - start, specs[name].dtype)))
        return pieces[-1][2]

    with (
        _file_errors("write", path),
        table_files.take_census(tables, path.parent) as census,
        create_tensor_file(path, model_shapes(specs.values(), census.rows)) as file,
    ):
        for calls in _batches(catalog.plan(Route(received=tuple(specs))), make_room):
            pull(calls)
            while pieces:
                file.write(*pieces.pop())
        census.write(file)


def load(
    specs: Mapping[str, ParameterSpec],
    tables: Tables,
    path: Path,
    upload: Callable[[Fetch], None],
) -> None:
    """Nothing changes until all of the file has been read and found to fit. Then `upload` gets the
    values of the parameters."""
    table_specs = [table.spec for table in tables.listed()]
    with _file_errors("read", path), open_tensor_file(path) as file:

        def fetch(name: str, start: int, stop: int) -> Array:
            what = f"parameter {name} in {path}"
            return cast(file.read(name, start, stop), specs[name].dtype, what)

        _check_names(specs, table_specs, file, path)
        for name, spec in specs.items():
            spec.check_shape(file.entries[name].shape, f"value in {path}")
            for block in Place(0, 1).blocks(spec):
                spec.check_values(fetch(name, block.start, block.stop))
        for table in table_specs:
            table_files.check(table, file, path)
        if table_specs:
            table_files.require_room(tables, table_specs, file)
        upload(fetch)
        for table in table_specs:
            table_files.load(tables, table, file)


def _check_names(
    specs: Mapping[str, ParameterSpec], tables: list[TableSpec], file: TensorFile, path: Path
) -> None:
    due = model_shapes(specs.values(), dict.fromkeys(tables, 0))
    if unknown := [name for name in file.entries if name not in due]:
        if table := table_of(unknown[0], file.entries):
            raise UnknownNameError(
                f"table: {table} does not exist, but {path} has it; call init_table first"
            )
        raise UnknownNameError(f"parameter: {unknown[0]} does not exist, but {path} has it")
    if missing := [name for name in specs if name not in file.entries]:
        raise InvalidArgumentError(f"{path} lacks the parameters {', '.join(missing)}")
    if missing := [name for name in due if name not in file.entries]:
        raise InvalidArgumentError(f"{path} lacks these tensors of tables: {', '.join(missing)}")


def stage(initialiser: Initialiser, fetch: Fetch) -> None:
    """The upload for `load` during initialisation."""
    for spec in initialiser.specs.values():
        initialiser.upload(spec, fetch)


def replace(catalog: Catalog, write: Run, fetch: Fetch) -> None:
    """The upload for `load` in a running job."""
    for calls in _batches(catalog.plan(Route(sent=tuple(catalog.specs))), fetch):
        write(calls)
