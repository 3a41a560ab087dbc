"""`LocalCopy`: a model in this process, to serve from."""

import os
import re
import threading
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pserver.shard.warnings import Warnings
from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.tables.group import Batch, TableGroup
from pserver.storage.tables.store import whole
from pserver.storage.tables.table import Table
from pserver_proto.errors import (
    InvalidArgumentError,
    StateError,
    UnknownNameError,
    unknown_parameter,
    unknown_table,
)
from pserver_proto.files.locations import Location, parse_location
from pserver_proto.files.targets import FileError
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, Array
from trainer_client import Client, Params, PServerWarning, adapters
from trainer_client.arrays.arguments import Names, chosen_names, require_mapping
from trainer_client.operations.model_files import open_model
from trainer_client.operations.scans import Chunk
from trainer_client.operations.tables import until_not_outdated
from trainer_client.operations.weight_news import Stamps
from trainer_client.params import Destinations
from trainer_client.rows import as_ids


class _Rows:
    """A copy of one table. Thread-safe."""

    def __init__(self, spec: TableSpec) -> None:
        plain = TableSpec(spec.name, spec.dim, None, spec.init_std, spec.seed, None, 1)
        self.table = Table(plain, Place(0, 1), Budget(), Overflows(Warnings()), time.monotonic)
        self._group = TableGroup([self.table])

    def write(self, ids: Array, values: Array) -> None:
        with self.table.lock:
            self._group.write(Batch(whole(ids), ids, values))

    def apply(self, chunks: Iterable[Chunk]) -> None:
        for ids, values, removed in chunks:
            with self.table.lock:
                self.table.delete(removed)
            self.write(ids, values)

    def read(self, ids: Array) -> Array:
        flat, dim = ids.flatten(), self.table.spec.dim
        values = np.empty((len(flat), dim), FLOAT32)
        self._group.read(Batch(whole(flat), flat, values))
        return values.reshape(*ids.shape, dim)

    def lacks_any(self, ids: Array) -> bool:
        with self.table.lock:
            return bool((self.table.rows.find(ids.flatten()) < 0).any())


class _Fetched(NamedTuple):
    rows: _Rows
    changes: list[Chunk]  # that `rows` lacks
    cursor: str


class LocalCopy(adapters.Copy):
    """A read-only model, from a model file or from a `Client`. Any thread may call it at any time.

    It never creates a row, and no read waits for a shard.
    """

    def __init__(self, source: Client | str | os.PathLike[str]) -> None:
        self._client = source if isinstance(source, Client) else None
        self._flats: dict[str, Array] = {}
        self._tables: dict[str, _Rows] = {}
        self._version = 0
        self._stamps: Stamps = {}
        self._cursors: dict[str, str] = {}
        self._unknown_first_values: dict[str, Location] = {}  # by table, until the warning
        self._weights_lock, self._refresh_lock = threading.Lock(), threading.Lock()
        if isinstance(source, Client):
            self._allocate(adapters.held_specs(source))
            self.refresh()
            return
        try:
            self._read_file(parse_location(source))
        except (FileError, InvalidArgumentError) as error:
            if not _may_mean_a_job(source):
                raise
            advice = "to copy a running job, pass Client(address)"
            raise type(error)(f"{error}; {advice}") from None

    def _allocate(self, specs: Mapping[str, ParameterSpec]) -> None:
        self._specs = specs
        self._flats = {name: np.empty(spec.size, spec.dtype) for name, spec in specs.items()}

    def _read_file(self, path: Location) -> None:
        with open_model(path) as (file, specs, tables, unnoted):
            self._specs = specs
            self._flats = {name: file.read(name, 0, spec.size) for name, spec in specs.items()}
            for saved in tables:
                rows = self._tables[saved.spec.name] = _Rows(saved.spec)
                for batch in saved.batches():
                    rows.write(*batch)
        self._unknown_first_values = dict.fromkeys(unnoted, path)

    def refresh(self) -> int:
        """Fetch what has changed, and return the job's version. If it raises, nothing changes."""
        if (client := self._client) is None:
            raise StateError("only a LocalCopy of a Client can refresh; make another of the file")
        with self._refresh_lock:
            news, fetched = adapters.weight_news(client, self._stamps), {}
            for name in adapters.table_names(client):
                with suppress(UnknownNameError):  # it has just been dropped
                    fetched[name] = until_not_outdated(partial(self._scan, client, name))
            for rows, changes, _ in fetched.values():
                rows.apply(changes)
            with self._weights_lock:
                for name, start, values in news.pieces:
                    self._flats[name][start : start + len(values)] = values
                self._version, self._stamps = news.version, news.stamps
            self._tables = {name: table.rows for name, table in fetched.items()}
            self._cursors = {name: table.cursor for name, table in fetched.items()}
            return news.version

    def _scan(self, client: Client, name: str) -> _Fetched:
        scan = client.scan_rows(name, since=self._cursors.get(name))
        if not scan.whole:
            return _Fetched(self._tables[name], list(scan), scan.cursor)
        rows = _Rows(scan._spec)
        rows.apply(scan)
        return _Fetched(rows, [], scan.cursor)

    def get_params(self, names: Names = None, *, out: Mapping[str, Any] | None = None) -> Params:
        """Copies of the weights, all from one refresh. The arguments are a Client's."""
        chosen = [*chosen_names(names, out, self._specs)]
        if unknown := [name for name in (*chosen, *(out or ())) if name not in self._specs]:
            if unknown[0] in self._tables:
                raise UnknownNameError(f"{unknown[0]} is a table, not a parameter; use get_rows")
            raise unknown_parameter(unknown[0])
        pulled = Destinations([self._specs[name] for name in chosen], out)
        with self._weights_lock:
            for name, flat in pulled.flats.items():
                flat[:] = self._flats[name]
            version = self._version
        return pulled.finish(version, out)

    def get_rows(self, name: str, ids: Any, *, create: bool = False) -> Array:
        """As a Client's. `create` is accepted, so that code can take either, and has no effect."""
        return self.lookup({name: ids})[name]

    def lookup(self, ids: Mapping[str, Any], *, create: bool = False) -> dict[str, Array]:
        """`get_rows` of many tables."""
        require_mapping(ids, "ids")
        tables, found = self._tables, {}
        for name, given in ids.items():
            if name not in tables:
                raise unknown_table(name)
            found[name] = tables[name].read(own := as_ids(given, name))
            if (path := self._unknown_first_values.get(name)) and tables[name].lacks_any(own):
                self._unknown_first_values = {}
                _warn_of_zeros(path)
        return found

    def _table_spec(self, name: str) -> TableSpec | None:
        return rows.table.spec if (rows := self._tables.get(name)) else None


def _may_mean_a_job(source: object) -> bool:
    """Whether it looks like shards' addresses, or is no path at all."""
    if isinstance(source, str):
        return bool(re.search(r"^\s*etcd\S*://|:\d+[\s,]*$", source))
    return not isinstance(source, os.PathLike)


def _warn_of_zeros(path: Location) -> None:
    warnings.warn(
        f"{path} does not record its tables' seed and init_std, so ids that have no row read as "
        "zeros; to get their first values, load it into a job and save it again",
        PServerWarning,
        stacklevel=3,
    )
