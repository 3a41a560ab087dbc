"""A job's weights and tables to and from one safetensors file, a few slabs at a time."""

import itertools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pserver_proto.errors import InvalidArgumentError, PServerError, UnknownNameError
from pserver_proto.files.model_files import model_shapes, table_of, write_model
from pserver_proto.files.saved_models import SavedModel, Ties, open_saved_model
from pserver_proto.files.targets import FileError
from pserver_proto.model.placement import SLAB_BYTES, Place
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import Array
from trainer_client.arrays.conversion import cast
from trainer_client.operations import table_files
from trainer_client.operations.initialiser import Initialiser
from trainer_client.operations.tables import Tables
from trainer_client.plans import Catalog, Fetch, Plan, PlanKey
from trainer_client.transport.payload import Call

_BATCH_BYTES = 32 << 20
_COMPARED_NAMES = 20

Run = Callable[[list[list[Call]]], object]


@contextmanager
def _file_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except PServerError:
        raise
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror}") from error


def _batches(plan: Plan, fetch: Fetch) -> Iterator[list[list[Call]]]:
    requests_each = max(1, _BATCH_BYTES // SLAB_BYTES // len(plan.requests))
    for first in range(0, max(map(len, plan.requests)), requests_each):
        yield [
            [request.call(fetch, fetch) for request in own[first : first + requests_each]]
            for own in plan.requests
        ]


def save(catalog: Catalog, tables: Tables, path: Path, pull: Run) -> None:
    with _file_errors("write", path), tempfile.TemporaryFile(dir=path.parent) as scratch:
        spool = table_files.IdSpool(tables, scratch)
        pieces = _pulled_pieces(catalog, pull)
        write_model(path, catalog.specs.values(), pieces, spool.row_counts, spool.rows_of)


def _pulled_pieces(catalog: Catalog, pull: Run) -> Iterator[tuple[str, int, Array]]:
    pieces: list[tuple[str, int, Array]] = []

    def make_room(name: str, start: int, stop: int) -> Array:
        pieces.append((name, start, np.empty(stop - start, catalog.specs[name].dtype)))
        return pieces[-1][2]

    for calls in _batches(catalog.plan(PlanKey(received=tuple(catalog.specs))), make_room):
        pull(calls)
        while pieces:
            yield pieces.pop()


def load(
    specs: Mapping[str, ParameterSpec],
    tables: Tables,
    path: Path,
    ties: Ties,
    upload: Callable[[Fetch], None],
) -> None:
    """Nothing changes until all of the file has been read and found to fit. Then `upload` gets the
    values of the parameters."""
    table_specs = [table.spec for table in tables.listed()]
    with _file_errors("read", path), open_saved_model(path) as saved:
        file = saved.under_names(specs, ties)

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
    specs: Mapping[str, ParameterSpec], tables: list[TableSpec], file: SavedModel, path: Path
) -> None:
    due = model_shapes(specs.values(), dict.fromkeys(tables, 0))
    missing = [name for name in specs if name not in file.entries]
    if unknown := [name for name in file.entries if name not in due]:
        if table := table_of(unknown[0], file.entries):
            raise UnknownNameError(
                f"table: {table} does not exist, but {path} has it; call init_table first"
            )
        advice = _advise_on_names(unknown, missing)
        raise UnknownNameError(f"parameter: {unknown[0]} does not exist, but {path} has it{advice}")
    if missing:
        is_part = re.search(r"-\d+-of-\d+", path.name)
        advice = "; it is one part of a model, so load its index or its folder" if is_part else ""
        raise InvalidArgumentError(f"{path} lacks the parameters {', '.join(missing)}{advice}")
    if missing := [name for name in due if name not in file.entries]:
        raise InvalidArgumentError(f"{path} lacks these tensors of tables: {', '.join(missing)}")


def _advise_on_names(unknown: list[str], missing: list[str]) -> str:
    """Wrappers such as DDP and torch.compile add a prefix to names, as a model's head does."""
    for theirs, own in itertools.product(unknown[:_COMPARED_NAMES], missing):
        if theirs.endswith(f".{own}") or own.endswith(f".{theirs}"):
            return (
                f". Its {theirs} differs from the job's {own} by a prefix; rename the tensors, "
                "or load the file into the model with the library that wrote it"
            )
    return ""


def stage(initialiser: Initialiser, fetch: Fetch) -> None:
    """The upload for `load` during initialisation."""
    for spec in initialiser.specs.values():
        initialiser.upload(spec, fetch)


def replace(catalog: Catalog, write: Run, fetch: Fetch) -> None:
    """The upload for `load` in a running job."""
    for calls in _batches(catalog.plan(PlanKey(sent=tuple(catalog.specs))), fetch):
        write(calls)
