"""A job's weights and tables to and from one safetensors file, a few slabs at a time."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pserver_proto.errors import InvalidArgumentError, PServerError, UnknownNameError
from pserver_proto.files.locations import Location, scratch_file
from pserver_proto.files.model_files import (
    model_shapes,
    noted_first_values,
    table_of,
    table_tensors,
    write_model,
)
from pserver_proto.files.saved_models import SavedModel, open_saved_model
from pserver_proto.files.targets import FileError
from pserver_proto.lanes.payload import Call
from pserver_proto.model.placement import SLAB_BYTES, Place
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import Array
from trainer_client.arrays.conversion import cast
from trainer_client.operations.initialiser import Initialiser
from trainer_client.operations.table_files import IdSpool, SavedTable, TableLoad
from trainer_client.operations.tables import Tables
from trainer_client.plans import Catalog, Fetch, Plan, PlanKey

_BATCH_BYTES = 32 << 20
_COMPARED_NAMES = 20

Run = Callable[[list[list[Call]]], object]


@contextmanager
def _file_errors(verb: str, path: Location) -> Iterator[None]:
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


def save(catalog: Catalog, tables: Tables, path: Location, pull: Run) -> None:
    with _file_errors("write", path), scratch_file(path) as scratch:
        spool = IdSpool(tables, scratch)
        pieces = _pulled_pieces(catalog, pull)
        write_model(path, catalog.specs.values(), pieces, spool.row_counts, spool.rows())


def _pulled_pieces(catalog: Catalog, pull: Run) -> Iterator[tuple[str, int, Array]]:
    pieces: list[tuple[str, int, Array]] = []

    def make_room(name: str, start: int, stop: int) -> Array:
        pieces.append((name, start, np.empty(stop - start, catalog.specs[name].dtype)))
        return pieces[-1][2]

    for calls in _batches(catalog.plan(PlanKey(received=tuple(catalog.specs))), make_room):
        pull(calls)
        while pieces:
            yield pieces.pop()


class Aliases(NamedTuple):
    """Other names under which a file may hold a model, as far as an adapter knows them."""

    ties: Sequence[Collection[str]] = ()  # the names of each tied tensor
    weights: Mapping[str, list[str]] = {}  # by table, the tensors of the nn.Embeddings in its place


class Mismatch(NamedTuple):
    """The parameters and tables that `load_model` has left out."""

    missing: list[str]
    """Those that the file lacks."""

    unexpected: list[str]
    """Those that only the file has."""


def load(
    tables: Tables,
    path: Location,
    aliases: Aliases,
    specs: Mapping[str, ParameterSpec],
    upload: Callable[[Collection[str], Fetch], None],
    *,
    strict: bool,
) -> Mismatch:
    """Nothing changes until all of the file has been read and found to fit. Then `upload` gets the
    names of the parameters in it, and their values."""
    table_specs = [table.spec for table in tables.listed()]
    model_shapes(specs.values(), dict.fromkeys(table_specs, 0))  # refuses names that collide
    weights = {table: names[0] for table, names in aliases.weights.items()}
    with _file_errors("read", path), open_saved_model(path, passes=2) as saved:
        ties = [*aliases.ties, *aliases.weights.values()]
        file = saved.under_names({*specs, *weights.values()}, ties)

        def fetch(name: str, start: int, stop: int) -> Array:
            what = f"parameter {name} in {path}"
            return cast(file.read(name, start, stop), specs[name].dtype, what)

        names = [name for name in specs if name in file.entries]
        found = [_find(spec, file, path, weights.get(spec.name)) for spec in table_specs]
        held = [table for table in found if table]
        used = {*names, *(name for table in held for name in (table.ids, table.values))}
        spare = dict.fromkeys(name for name in file.entries if name not in used)
        lacking = [spec.name for spec, table in zip(table_specs, found, strict=True) if not table]
        missing = [name for name in specs if name not in file.entries]
        if strict:
            _require_match(missing, lacking, spare, path, knows_model=bool(weights))
        for name in names:
            specs[name].check_shape(file.entries[name].shape, f"value in {path}")
            for block in Place(0, 1).blocks(specs[name]):
                specs[name].check_values(fetch(name, block.start, block.stop))
        rows = TableLoad(tables, held)
        upload(names, fetch)
        rows.run()
    unexpected = dict.fromkeys(table_of(name, spare) or name for name in spare)
    return Mismatch([*missing, *lacking], [*unexpected])


def _find(
    spec: TableSpec, file: SavedModel, path: Location, weight: str | None
) -> SavedTable | None:
    ids, values = table_tensors(spec.name)
    if table_of(ids, file.entries):
        return SavedTable(spec, file, path, ids, values)
    return SavedTable(spec, file, path, None, weight) if weight and weight in file.entries else None


def _require_match(
    missing: list[str],
    missing_tables: list[str],
    spare: Collection[str],
    path: Location,
    *,
    knows_model: bool,
) -> None:
    due = [name for table in missing_tables for name in table_tensors(table)]
    if unknown := [name for name in spare if name not in due]:
        if table := table_of(unknown[0], spare):
            raise UnknownNameError(
                f"table: {table} does not exist, but {path} has it; call init_table first"
            )
        advice = _advise_on_names(unknown, missing)
        if missing_tables and not (advice or knows_model) and unknown[0].endswith("weight"):
            advice = (
                ". If that is an nn.Embedding's weight, this client does not know its table: use "
                "the DistributedOptimizer's client, or call pull(model, client) first"
            )
        raise UnknownNameError(f"parameter: {unknown[0]} does not exist, but {path} has it{advice}")
    if missing:
        is_part = re.search(r"-\d+-of-\d+", path.name)
        advice = "; it is one part of a model, so load its index or its folder" if is_part else ""
        raise InvalidArgumentError(f"{path} lacks the parameters {', '.join(missing)}{advice}")
    if lacking := [name for name in due if name not in spare]:
        raise InvalidArgumentError(f"{path} lacks these tensors of tables: {', '.join(lacking)}")


def _advise_on_names(unknown: list[str], missing: list[str]) -> str:
    """Wrappers such as DDP and torch.compile add a prefix to names, as a model's head does."""
    for theirs, own in itertools.product(unknown[:_COMPARED_NAMES], missing):
        if theirs.endswith(f".{own}") or own.endswith(f".{theirs}"):
            return (
                f". Its {theirs} differs from the job's {own} by a prefix; rename the tensors, "
                "or load the file into the model with the library that wrote it"
            )
    return ""


def stage(initialiser: Initialiser, names: Collection[str], fetch: Fetch) -> None:
    """The upload for `load` during initialisation."""
    for name in names:
        initialiser.upload(initialiser.specs[name], fetch)


def replace(catalog: Catalog, write: Run, names: Collection[str], fetch: Fetch) -> None:
    """The upload for `load` in a running job."""
    for calls in _batches(catalog.plan(PlanKey(sent=tuple(names))), fetch):
        write(calls)


class OpenModel(NamedTuple):
    """A model file, as it describes itself."""

    file: SavedModel
    parameters: dict[str, ParameterSpec]
    tables: list[SavedTable]
    unnoted: list[str]  # the tables whose first values it does not record. Theirs are zeros


@contextmanager
def open_model(path: Location) -> Iterator[OpenModel]:
    with _file_errors("read", path), open_saved_model(path) as file:
        noted, parameters, tables = noted_first_values(file.metadata, path), {}, {}
        for name, (dtype, shape, _) in file.entries.items():
            if (table := table_of(name, file.entries)) is None:
                parameters[name] = ParameterSpec(name, dtype, shape)
            elif name == (tensors := table_tensors(table))[1]:
                seed, init_std = noted.get(table, (0, 0.0))
                spec = TableSpec(table, shape[-1] if shape else 0, None, init_std, seed, None, 1)
                tables[table] = SavedTable(spec, file, path, *tensors)
        yield OpenModel(file, parameters, [*tables.values()], [*tables.keys() - noted.keys()])
