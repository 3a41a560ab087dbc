"""What a lane's TableCall means. lane.proto is the contract."""

from typing import TYPE_CHECKING

import numpy as np

from pserver.shard.shard import Shard
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lane_pb2 import TableCall, TableList
from pserver_proto.model import tensors
from pserver_proto.model.tensors import BYTE, FLOAT32, HALVES, INT64, Array, require_finite
from pserver_proto.wire.frames import NO_BYTES, ReplyBuffer, check_frame_size

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


def answer(shard: Shard, call: TableCall, payload: Array, reply_buffer: ReplyBuffer) -> Array:
    """Any action but GRADIENT. Returns the reply's payload."""
    if call.action in (TableCall.READ, TableCall.USE):
        return _read(shard, call, payload, reply_buffer)
    if call.action == TableCall.SCAN:
        if call.parts.bit_count() != 1 or call.part >= call.parts:
            raise InvalidArgumentError(f"a table has no part {call.part} of {call.parts}")
        ids = shard.table(call.table).scan(call.part, call.parts)
        return _reply(ids.view(BYTE), reply_buffer)
    if call.action not in (TableCall.DECLARE, TableCall.WRITE, TableCall.CLEAR):
        raise InvalidArgumentError(f"{call.action} is not the code of an action on a table")
    with shard.staging(call.attempt) if call.attempt else shard.between_attempts():
        _change(shard, call, payload)
    return NO_BYTES


def _change(shard: Shard, call: TableCall, payload: Array) -> None:
    name = call.table.name
    is_new, table = name not in shard.tables, shard.table(call.table)
    if not call.attempt:  # another client wants it too, so it outlasts the initialiser
        shard.staged_tables.discard(name)
    if call.action == TableCall.DECLARE:
        if call.attempt and is_new:
            shard.staged_tables.add(name)
        return
    if call.attempt:
        shard.staged_rows.add(name)
    elif not shard.job.permanent:
        shard.note_early_rows(name)
    if call.action == TableCall.WRITE:
        shard.job.change(table.write, *decode_rows(table, call, payload))
    else:
        shard.job.change(table.clear)


def _read(shard: Shard, call: TableCall, payload: Array, reply_buffer: ReplyBuffer) -> Array:
    table = shard.table(call.table)
    ids = _decode_ids(table, payload, 0)
    size = len(ids) * table.spec.dim * FLOAT32.itemsize
    check_frame_size(size)
    data = reply_buffer(size)
    out = data.view(FLOAT32).reshape(len(ids), table.spec.dim)
    if call.action == TableCall.USE:
        shard.job.change(table.use, ids, out)
    else:
        table.read(ids, out)
    return data


def list_tables(shard: Shard, reply_buffer: ReplyBuffer) -> Array:
    entries = [TableList.Entry(table=t.spec.message, rows=len(t.rows)) for t in shard.tables]
    return _reply(np.frombuffer(TableList(entries=entries).SerializeToString(), BYTE), reply_buffer)


def decode_rows(table: "Table", call: TableCall, payload: Array) -> tuple[Array, Array]:
    """Checked ids, and their gradients or new values as a view of the payload."""
    is_gradient = call.action == TableCall.GRADIENT
    what = f"the {'gradient' if is_gradient else 'new values'} of table {table.spec.name}"
    dtype = tensors.dtype_from_code(call.dtype) if is_gradient else FLOAT32
    if dtype != FLOAT32 and dtype not in HALVES:
        raise InvalidArgumentError(f"{what} cannot be {dtype}")
    ids = _decode_ids(table, payload, table.spec.dim * dtype.itemsize)
    values = payload[ids.nbytes :].view(dtype)
    require_finite(values, what)
    return ids, values.reshape(len(ids), table.spec.dim)


def _decode_ids(table: "Table", payload: Array, row_bytes: int) -> Array:
    """Those at the start of a payload that has `row_bytes` more for each."""
    count, rest = divmod(len(payload), INT64.itemsize + row_bytes)
    if rest:
        raise InvalidArgumentError(
            f"a call on table {table.spec.name} has {len(payload)} bytes, "
            f"but each id takes {INT64.itemsize + row_bytes}"
        )
    # A copy, since the reply may overlay them, and since the kernels trust them not to change.
    ids = np.frombuffer(payload, INT64, count).copy()
    table.require_local(ids)
    return ids


def _reply(content: Array, reply_buffer: ReplyBuffer) -> Array:
    check_frame_size(len(content))
    data = reply_buffer(len(content))
    data[:] = content
    return data
