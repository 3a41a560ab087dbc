"""Reading the tables of a checkpoint, whatever the number of shards and files that hold them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pserver.checkpoints.files import Checkpoint, DataFile
from pserver.checkpoints.manifest import DamagedError, ShardEntry, TableEntry
from pserver.checkpoints.tables import REMOVED, UPTIME, store_shapes, tensor_name
from pserver.storage.tables.filling import Filling
from pserver.storage.tables.history import History, SavedHistory
from pserver.storage.tables.snapshot import Chunk, rows_in_a_chunk
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import INT64, Array
from pserver_proto.progress import Work

_NO_IDS = np.empty(0, INT64)


class _Part(NamedTuple):
    """One store of a table in one file: all of it, or its changes since the file before."""

    file: DataFile
    entry: TableEntry
    store: str
    is_whole: bool
    age: float  # of the file when the checkpoint was taken, in seconds of uptime

    def _name(self, column: str) -> str:
        return tensor_name(self.entry.spec.name, self.store, column)

    def removed(self) -> Array:
        name = self._name(REMOVED)
        return self.file.take(name) if name in self.file.entries else _NO_IDS

    def chunks(self) -> Iterator[Chunk]:
        file, ids = self.file, self.file.entries.get(self._name("ids"))
        rows = ids.size if ids else 0
        file.require(store_shapes(self.entry, self.store, rows))
        size = rows_in_a_chunk(self.entry.layouts[self.store].record)
        for start in range(0, rows, size):
            count = min(size, rows - start)
            columns = {
                "stamps": np.ones(count, INT64),
                "used": np.arange(start, start + count) + 1,
                "idle": np.zeros(count),
            }
            for column in Chunk._fields:
                if (name := self._name(column)) in file.entries:
                    columns[column] = file.take(name, count)
            yield Chunk(**columns | {"idle": columns["idle"] + self.age})


class SavedRows:
    """The rows of the tables `specs`, which may have been altered since, or while the shards wrote
    their files."""

    def __init__(
        self, checkpoint: Checkpoint, specs: Iterable[TableSpec], work: Work | None = None
    ) -> None:
        self._checkpoint, self._shards, self._work = checkpoint, checkpoint.manifest.shards, work
        self._specs = {spec.name: spec for spec in specs if not spec.is_dropped}
        self._entries = [{e.spec.name: e for e in self._kept(shard)} for shard in self._shards]

    def _kept(self, shard: ShardEntry) -> Iterator[TableEntry]:
        for entry in shard.tables:
            if (spec := self._specs.get(entry.spec.name)) and spec.keeps_rows_of(entry.spec):
                yield entry

    def _parts(self, index: int, *, newest_first: bool = False) -> Iterator[_Part]:
        """A file has been verified once all of its parts have passed."""
        shard = self._shards[index]
        for position, record in sorted(enumerate(shard.rows), reverse=newest_first):
            with self._checkpoint.open(record, self._work) as file:
                age = shard.uptime - float(file.metadata.get(UPTIME, shard.uptime))
                for name, entry in self._entries[index].items():
                    has_changes = tensor_name(name, "rows", "ids") in file.entries
                    if position == entry.first or (position > entry.first and has_changes):
                        is_whole = position == entry.first
                        yield from (_Part(file, entry, s, is_whole, age) for s in entry.sizes)

    def counts(self) -> dict[TableSpec, int]:
        return {
            spec: sum(own[name].sizes["rows"] for own in self._entries if name in own)
            for name, spec in self._specs.items()
        }

    def weights(self) -> Iterator[tuple[TableSpec, Array, Array]]:
        """Batches of ids and rows, with each id once."""
        for index, entries in enumerate(self._entries):
            settled = dict.fromkeys(entries, _NO_IDS)  # sorted ids that a later file has decided
            left = {name: entry.sizes["rows"] for name, entry in entries.items()}
            for part in self._parts(index, newest_first=True):
                if part.store != "rows":
                    continue
                name, seen = part.entry.spec.name, [part.removed()]
                for ids, values, *_ in part.chunks():
                    latest = ~_are_among(ids, settled[name])
                    seen += [] if part.is_whole else [ids]
                    left[name] -= int(latest.sum())
                    if left[name] >= 0:
                        yield self._specs[name], ids[latest], values[latest, 0]
                settled[name] = np.sort(np.concatenate([settled[name], *seen]))
            if any(left.values()):
                raise DamagedError(f"{self._checkpoint.folder} has other rows than it lists")

    def fill(self, fillings: Mapping[str, Filling], place: Place, *, keeps_history: bool) -> None:
        """Fill and end them. `keeps_history` says that the shard has lost nothing since."""
        is_resharded = len(self._shards) != place.shards
        removed: dict[str, list[Array]] = {name: [] for name in fillings}
        for index in place.row_sources(len(self._shards)):
            for part in self._parts(index):
                name = part.entry.spec.name
                if part.store in fillings[name].table.stores:
                    ids = _merge(part, fillings[name], place if is_resharded else None)
                    removed[name] += [ids] * (part.store == "rows")
        for name, filling in fillings.items():
            own = None if is_resharded else self._entries[place.shard].get(name)
            entries = [own] if own else [each[name] for each in self._entries if name in each]
            table = filling.table
            table.steps = max((entry.steps for entry in entries), default=0)
            filling.end(max([1, *(entry.lineage.stamp for entry in entries if entry.lineage)]))
            if keeps_history and own and own.lineage and len(table.rows) == own.sizes["rows"]:
                ends, removals, logged = own.lineage
                ids = np.concatenate([_NO_IDS, *removed[name]])
                saved = SavedHistory(ends, removals, ids[max(0, len(ids) - logged) :])
                table.rows.history = History.continuing(saved)


def _merge(part: _Part, filling: Filling, only: Place | None) -> Array:
    """Returns the part's removals."""
    removed, states = part.removed(), part.entry.layouts[part.store].states
    if not part.is_whole:
        filling.remove(part.store, removed)
    for chunk in part.chunks():
        if only:
            chunk = chunk.select(shards_of_rows(chunk.ids, only.shards) == only.shard)
        filling.merge(part.store, chunk, states, are_new=part.is_whole)
    return removed


def _are_among(ids: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(ids), bool)
    found: Array = ordered.take(np.searchsorted(ordered, ids), mode="clip") == ids
    return found
