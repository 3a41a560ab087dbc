"""A job's embedding tables, as a client reaches them outside a push."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import ExhaustedError, UnknownNameError
from pserver_proto.limits import MAX_MESSAGE_BYTES, MAX_SHARD_ROWS
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from trainer_client.cluster.shards import Shards
from trainer_client.cluster.status import read_status
from trainer_client.rows import RowPayload, Share, as_ids, as_rows, deal, table_message
from trainer_client.transport.payload import NOTHING, Call, Inbox, payload_of

_FRAME_BYTES = 512 << 10  # of rows; the shard gathers one frame while the client takes another
_SCAN_IDS = 1 << 16  # in one reply, on average at most
_LIST = pb.Request(list_tables=True).SerializeToString()


class Listed(NamedTuple):
    spec: TableSpec
    rows: list[int]  # by shard


class Tables:
    """`run` takes a list of calls for each shard. `attempt` is this client's, as an initialiser."""

    def __init__(
        self,
        shards: Shards,
        run: Callable[[Sequence[list[Call]]], object],
        attempt: Callable[[], int],
    ) -> None:
        self._shards, self._run, self._attempt = shards, run, attempt
        self._known: dict[str, TableSpec] = {}

    @property
    def _count(self) -> int:
        return len(self._shards.links)

    def listed(self) -> list[Listed]:
        """The tables that any shard has just now, in the order of their names."""
        inboxes = [Inbox() for _ in range(self._count)]
        self._shards.run_as_reader([[Call(_LIST, NOTHING, inbox)] for inbox in inboxes])
        tables: dict[str, Listed] = {}
        for shard, inbox in enumerate(inboxes):
            for entry in pb.TableList.FromString(inbox.data.tobytes()).entries:
                name = entry.table.name
                if name not in tables:
                    tables[name] = Listed(TableSpec.from_proto(entry.table), [0] * self._count)
                    self._known[name] = tables[name].spec
                tables[name].rows[shard] = entry.rows
        return [tables[name] for name in sorted(tables)]

    def find(self, name: str) -> TableSpec | None:
        if name not in self._known:
            self.listed()
        return self._known.get(name)

    def spec(self, name: str) -> TableSpec:
        if spec := self.find(name):
            return spec
        raise UnknownNameError(f"table: {name} does not exist")

    def declare(self, spec: TableSpec) -> None:
        """Shard 0 comes first, so of two clients with different settings one wins everywhere."""
        self._shards.require_rule(spec.optimizer)
        spec.row_limit(Place(0, self._count))
        if not self._attempt():  # after a rollback, shard 0 may lack what the others have
            for table in self.listed():
                if table.spec.name == spec.name:
                    table.spec.require_same(spec)
        call = Call(table_message(spec, pb.TableCall.DECLARE, attempt=self._attempt()))
        others = self._count - 1
        self._shards.run_as_reader([[call], *[[]] * others])
        if others:
            self._shards.run_as_reader([[], *[[call]] * others])
        self._known[spec.name] = spec

    def read(self, spec: TableSpec, ids: Any, *, create: bool) -> Array:
        ids = as_ids(ids, spec)
        out = np.empty((*ids.shape, spec.dim), FLOAT32)
        rows, size = out.reshape(-1, spec.dim), _rows_in_a_frame(spec, creates=create)
        message = table_message(spec, pb.TableCall.USE if create else pb.TableCall.READ)

        def call(piece: Share) -> Call:
            return Call(message, payload_of(piece.ids), RowPayload(piece, rows, with_ids=False))

        self._run([[*map(call, share.cut(size))] for share in deal(ids.reshape(-1), self._count)])
        return out

    def write(self, spec: TableSpec, ids: Any, values: Any) -> None:
        ids, values = as_rows(ids, values, spec, "new values")
        message = table_message(spec, pb.TableCall.WRITE, attempt=self._attempt())
        size = _rows_in_a_frame(spec, creates=True)

        def call(piece: Share) -> Call:
            return Call(message, RowPayload(piece, values, with_ids=True))

        self._run([[*map(call, share.cut(size))] for share in deal(ids, self._count)])

    def require_room(self, contents: Mapping[TableSpec, Iterable[Array]]) -> None:
        """Raise unless each shard's memory would hold these ids in place of the tables' own."""
        rows: dict[TableSpec, Array] = {spec: np.zeros(self._count, INT64) for spec in contents}
        for spec, batches in contents.items():
            for ids in batches:
                rows[spec] += [len(share.ids) for share in deal(ids, self._count)]
        for shard in read_status(self._shards)["shards"]:
            if shard["error"]:
                continue  # the next call waits for it
            place, size = Place(shard["index"], self._count), shard["memory_bytes"]
            for spec, counts in rows.items():
                kept = min(int(counts[place.shard]), spec.row_limit(place) or MAX_SHARD_ROWS)
                more = kept - shard["table_rows"].get(spec.name, 0)
                size += more * spec.stores["rows"].row_bytes
            if size > (limit := shard["memory_limit_bytes"]) > 0:
                raise ExhaustedError(
                    f"the new rows of table {', '.join(spec.name for spec in rows)} would take "
                    f"{place} to {size} bytes, of its {limit}; add shards or raise --max-memory"
                )

    def clear(self, spec: TableSpec) -> None:
        call = Call(table_message(spec, pb.TableCall.CLEAR, attempt=self._attempt()))
        self._run([[call]] * self._count)

    def scan(self, table: Listed) -> Iterator[Array]:
        """Each id that has a row, a few at a time. None comes twice, even during training."""
        parts = 1 << (max(table.rows) // _SCAN_IDS).bit_length()
        for part in range(parts):
            message = table_message(table.spec, pb.TableCall.SCAN, part=part, parts=parts)
            inboxes = [Inbox() for _ in range(self._count)]
            self._run([[Call(message, NOTHING, inbox)] for inbox in inboxes])
            for inbox in inboxes:
                yield inbox.data.view(INT64)


def _rows_in_a_frame(spec: TableSpec, *, creates: bool) -> int:
    # A shard evicts no row that the frame at hand names, but cannot know those of the next.
    size = MAX_MESSAGE_BYTES // 4 if creates and spec.max_rows else _FRAME_BYTES
    return size // max(spec.dim * FLOAT32.itemsize, 2 * INT64.itemsize)
