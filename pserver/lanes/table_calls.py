"""What a lane's calls on tables mean. lane.proto is the contract."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message

from pserver.lanes.requests import PushHeader
from pserver.lanes.table_requests import TableRequest
from pserver.logic.round import Unit
from pserver.shard.shard import Shard
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lane_pb2 import Position, TableCall, TableList
from pserver_proto.model.tensors import BYTE, FLOAT32, INT64, Array
from pserver_proto.wire.frames import NO_BYTES, ReplyBuffer, check_frame_size

if TYPE_CHECKING:
    from pserver.storage.tables.group import RowGradient
    from pserver.storage.tables.table import Table


def gradients(
    request: TableRequest, header: PushHeader, payload: Array
) -> dict[Unit, "RowGradient"]:
    """For GRADIENT, in the order of the names."""
    found: dict[Unit, Any] = dict.fromkeys(request.names)
    sections = zip(request.decode(payload), request.specs, request.settings, strict=True)
    for (group, batch), specs, settings in sections:
        found |= group.gradients(batch, map(header.optimizer, specs, settings))
    return found


def list_tables(shard: Shard, names: Sequence[str], reply_buffer: ReplyBuffer) -> Array:
    tables, listing = shard.tables, TableList()
    for table in filter(None, map(tables.get, names)) if names else tables:
        spec = table.spec
        entry = listing.entries.add(table=spec.as_created().message, rows=len(table.rows))
        if spec.first:
            entry.current.CopyFrom(spec.message)
    dropped = map(tables.dropped.get, names or tables.dropped.copy())
    listing.dropped.extend(spec.message for spec in dropped if spec)
    return _reply(reply_buffer, _bytes_of(listing))


def answer(shard: Shard, request: TableRequest, payload: Array, reply_buffer: ReplyBuffer) -> Array:
    """Any action but GRADIENT. Returns the reply's payload."""
    if request.action in (TableCall.READ, TableCall.USE):
        return _read(shard, request, payload, reply_buffer)
    if request.action not in _ACTIONS:
        raise InvalidArgumentError(f"{request.action} is not the code of an action on a table")
    parts = _ACTIONS[request.action](_Call(shard, request, payload))
    return _reply(reply_buffer, *parts) if parts else NO_BYTES


def _read(shard: Shard, request: TableRequest, payload: Array, reply_buffer: ReplyBuffer) -> Array:
    sections = request.decode(payload)
    sizes = [len(batch.ids) * batch.values.shape[1] for _, batch in sections]
    check_frame_size(size := sum(sizes) * FLOAT32.itemsize)
    data = reply_buffer(size)
    rest = data.view(FLOAT32)
    for (group, batch), size in zip(sections, sizes, strict=True):
        out, rest = (
            batch._replace(values=rest[:size].reshape(-1, batch.values.shape[1])),
            rest[size:],
        )
        if request.action == TableCall.USE:
            shard.loads.read(shard.job.change, group.use, out)
        else:
            shard.loads.read(group.read, out)
    return data


class _Call:
    """The actions on one table. Each returns the parts of its reply, if that has any."""

    def __init__(self, shard: Shard, request: TableRequest, payload: Array) -> None:
        self._shard, self._request, self._payload = shard, request, payload
        self._call, self._spec = request.call, request.specs[0][0]

    @property
    def _table(self) -> "Table":
        return self._request.groups()[0].tables[0]

    def _numbers(self, count: int) -> list[int]:
        if len(self._payload) == count * INT64.itemsize:
            numbers: list[int] = self._payload.view(INT64).tolist()
            if min(numbers) >= 0:
                return numbers
        raise InvalidArgumentError(
            f"a call on table {self._spec.name} needs {count} numbers from 0"
        )

    def declare(self) -> None:
        self._shard.declare_table(self._spec, self._call.attempt)

    def define(self) -> list[Array]:
        with self._shard.between_attempts():
            return [_bytes_of(self._shard.definitions.define(self._spec).message)]

    def write(self) -> None:
        with self._shard.setting_rows(self._spec, self._call.attempt):
            ((group, batch),) = self._request.decode(self._payload)
            self._shard.job.change(group.write, batch)

    def clear(self) -> None:
        with self._shard.setting_rows(self._spec, self._call.attempt):
            self._shard.job.change(self._table.clear)

    def delete(self) -> None:
        ((_, batch),) = self._request.decode(self._payload)
        self._shard.job.change(self._table.delete, batch.ids)

    def scan(self) -> list[Array]:
        part, parts = self._call.part, self._call.parts
        if parts.bit_count() != 1 or part >= parts:
            raise InvalidArgumentError(f"a table has no part {part} of {parts}")
        return [self._shard.loads.read(self._table.scan, part, parts)]

    def start_scan(self) -> list[Array]:
        since = Position.FromString(self._payload.tobytes())
        start = self._shard.loads.read(self._table.start_scan, since)
        start.job = self._shard.job.id
        return [_bytes_of(start)]

    def scan_changes(self) -> list[Array]:
        history, since, below = self._numbers(3)
        changes = self._shard.loads.read(self._table.changes, history, since, below)
        return [np.array([changes.end, changes.stamp]), changes.ids, changes.weights]

    def begin_load(self) -> None:
        shard, (count,) = self._shard, self._numbers(1)
        shard.loads.take_turn(self._table, self._call.load)
        with shard.setting_rows(self._spec, self._call.attempt):
            shard.loads.begin(self._table, self._call.load, count)

    def load_rows(self) -> None:
        ((_, batch),) = self._request.decode(self._payload)
        self._shard.loads.add(self._table, self._call.load, batch.ids, batch.values)

    def end_load(self) -> None:
        with self._shard.setting_rows(self._spec, self._call.attempt):
            self._shard.loads.end(self._table, self._call.load)


_ACTIONS: dict[int, Callable[[_Call], Any]] = {
    code: getattr(_Call, name.lower())
    for name, code in TableCall.Action.items()
    if hasattr(_Call, name.lower())
}


def _bytes_of(message: Message) -> Array:
    return np.frombuffer(message.SerializeToString(), BYTE)


def _reply(reply_buffer: ReplyBuffer, *parts: Array) -> Array:
    check_frame_size(size := sum(part.nbytes for part in parts))
    return np.concatenate([part.reshape(-1).view(BYTE) for part in parts], out=reply_buffer(size))
