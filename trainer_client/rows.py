"""Users' ids and rows: checked, divided among the shards, and put into payloads."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.model import clipping, tensors
from pserver_proto.model.placement import shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import (
    BFLOAT16,
    BYTE,
    FLOAT32,
    INT8,
    INT64,
    Array,
    DType,
    require_finite,
)
from pserver_proto.wire.frames import check_frame_size
from trainer_client.arrays.conversion import as_array, cast, require_compressible
from trainer_client.transport.payload import Call, Payload

_GRADIENT = pb.TableCall.GRADIENT
_HEADER_ROOM = 1 << 20  # in a frame, for its message and for what opens the push


class Rows(NamedTuple):
    """A table's gradient: integer `ids` of any shape, and `values` of shape `ids.shape + (dim,)`.

    The values of a repeated id are summed.
    """

    ids: Any
    values: Any


def as_ids(value: Any, spec: TableSpec) -> Array:
    """Contiguous int64 of the same shape. An unsigned id keeps its 64 bits."""
    what = f"the ids for table {spec.name}"
    ids = as_array(value, what)
    if ids.dtype.kind not in "iu" and ids.size:  # NumPy makes floats of an empty list
        if (gaps := np.flatnonzero(np.isnan(ids))).size:  # a column with a gap becomes floats
            raise InvalidArgumentError(
                f"{what} have a missing value (null or NaN) at flat index {gaps[0]}; "
                "drop or fill it"
            )
        hint = "; give all columns one integer type" if hasattr(value, "columns") else ""
        raise InvalidArgumentError(f"{what} must be 64-bit integers, not {ids.dtype}{hint}")
    return ids.astype(INT64, order="C", copy=False)


def as_rows(
    ids: Any, values: Any, spec: TableSpec, what: str, compression: DType | None = None
) -> tuple[Array, Array]:
    """Flat ids, and a row of finite float32 for each."""
    what = f"the {what} of table {spec.name}"
    ids, values = as_ids(ids, spec), as_array(values, what)
    due = (*ids.shape, spec.dim)
    if values.shape != due and (ids.size or values.shape != (0,)):
        raise InvalidArgumentError(
            f"{what} must have shape {due}, for ids of shape {ids.shape} and a width of "
            f"{spec.dim}, not {values.shape}"
        )
    flat = cast(values, FLOAT32, what)
    if compression is None:
        require_finite(flat, what)
    else:
        require_compressible(flat, compression, what)
    return ids.reshape(-1), flat.reshape(-1, spec.dim)


class Share(NamedTuple):
    """Some of a call's ids, and their positions among all of its ids."""

    ids: Array
    positions: Array | slice

    def cut(self, size: int) -> list["Share"]:
        """Cut into even pieces of about `size` ids, and at most half more; none if it is empty."""
        pieces, count = [], max(1, round(len(self.ids) / size))
        even_size = max(1, math.ceil(len(self.ids) / count))
        for start in range(0, len(self.ids), even_size):
            piece = slice(start, start + even_size)
            positions = piece if isinstance(self.positions, slice) else self.positions[piece]
            pieces.append(Share(self.ids[piece], positions))
        return pieces


def deal(ids: Array, shards: int) -> list[Share]:
    """Each shard's share of flat ids, in their order."""
    if shards == 1:
        return [Share(ids, slice(None))]
    owners = shards_of_rows(ids, shards)
    order = np.argsort(owners, kind="stable")  # a radix sort, for so small a type
    dealt = ids[order]
    ends = itertools.accumulate(np.bincount(owners, minlength=shards).tolist(), initial=0)
    return [Share(dealt[start:end], order[start:end]) for start, end in itertools.pairwise(ends)]


class RowPayload(Payload):
    """A share's `ids` (unless they are left out), and then its rows of `rows` as `dtype`."""

    def __init__(
        self, share: Share, rows: Array, dtype: DType = FLOAT32, *, with_ids: bool
    ) -> None:
        self._ids = share.ids.view(BYTE)[: None if with_ids else 0]
        self._positions, self._rows = share.positions, rows
        size = len(self._ids) + len(share.ids) * rows.shape[1] * dtype.itemsize
        super().__init__([], dtype, size)

    def direct_buffers(self) -> list[memoryview] | None:
        if not isinstance(self._positions, slice) or self.dtype != FLOAT32:
            return None
        rows = self._rows[self._positions].reshape(-1).view(BYTE)
        return [part.data for part in (self._ids, rows) if len(part)]

    def gather(self, data: Array) -> Array:
        data[: len(self._ids)] = self._ids
        rows = data[len(self._ids) :].view(self.dtype).reshape(-1, self._rows.shape[1])
        if isinstance(self._positions, slice) or self.dtype != FLOAT32:
            rows[:] = self._rows[self._positions]
        else:  # any mode but the default spares a copy
            self._rows.take(self._positions, axis=0, out=rows, mode="clip")
        return data

    def scatter(self, data: Array) -> None:
        whole_row = np.dtype((np.void, self._rows.shape[1] * FLOAT32.itemsize))
        self._rows.reshape(-1).view(whole_row)[self._positions] = data.view(whole_row)


@functools.lru_cache(maxsize=1024)
def table_message(spec: TableSpec, action: "pb.TableCall.Action", **fields: Any) -> bytes:
    request = pb.Request(table_call=pb.TableCall(action=action, table=spec.message, **fields))
    return request.SerializeToString()


class RowPush:
    """One table's part of a push, checked."""

    def __init__(self, spec: TableSpec, rows: Rows, group: int, compression: DType | None) -> None:
        if compression is INT8:  # a row comes too seldom for feedback of its rounding errors
            compression = BFLOAT16
        self.ids, self.values = as_rows(*rows, spec, "gradient", compression)
        self._spec, self._group = spec, group
        self._dtype = FLOAT32 if compression is None else compression

    def squares(self) -> list[float]:
        """See clipping.squares. A repeated id's values are added first."""
        distinct, positions = np.unique(self.ids, return_inverse=True)
        sums = np.zeros((len(distinct), self._spec.dim))
        np.add.at(sums, positions, self.values)
        return clipping.squares(sums.reshape(-1), np.array([0, sums.size]))

    def calls(self, shards: int) -> list[Call]:
        """One for each shard, with or without ids."""
        calls, dtype = [], tensors.dtype_code(self._dtype)
        message = table_message(self._spec, _GRADIENT, dtype=dtype, settings=self._group)
        for share in deal(self.ids, shards):
            payload = RowPayload(share, self.values, self._dtype, with_ids=True)
            try:
                check_frame_size(payload.size + _HEADER_ROOM)
            except ExhaustedError as error:
                raise ExhaustedError(
                    f"table {self._spec.name} has {len(share.ids)} rows for one shard in one push, "
                    f"and {error}; sum repeated ids first, or push smaller batches"
                ) from None
            calls.append(Call(message, payload))
        return calls
