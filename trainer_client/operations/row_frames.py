"""Ids and rows, divided among the shards and put into frames. lane.proto has their layout."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.lanes.payload import Joined, Payload, payload_of
from pserver_proto.model.placement import shards_of_rows
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import BYTE, FLOAT32, INT64, Array, DType

Specs = tuple[TableSpec, ...]


class Share(NamedTuple):
    """Some of a section's ids, their positions in it, and the bounds of each table's among them."""

    ids: Array
    positions: Array | slice
    bounds: Array

    def cut(self, size: int) -> list["Share"]:
        """Cut into even pieces of about `size` ids, and at most half more; none if it is empty."""
        count = max(1, round(len(self.ids) / size))
        if count == 1:
            return [self] if len(self.ids) else []
        pieces, even_size = [], math.ceil(len(self.ids) / count)
        for start in range(0, len(self.ids), even_size):
            piece = slice(start, start + even_size)
            positions = piece if isinstance(self.positions, slice) else self.positions[piece]
            bounds = np.minimum(np.maximum(self.bounds - start, 0), even_size)
            pieces.append(Share(self.ids[piece], positions, bounds))
        return pieces


class Section(NamedTuple):
    """Tables of one width, with their flat ids end to end, and a row for each id."""

    specs: Specs
    bounds: list[int]
    ids: Array
    rows: Array

    @classmethod
    def of(cls, specs: Specs, ids: Sequence[Array], rows: Array) -> "Section":
        return cls(specs, [*itertools.accumulate(map(len, ids), initial=0)], end_to_end(ids), rows)

    def deal(self, shards: int) -> list[Share]:
        """Each shard's share of the ids, in their order."""
        bounds = np.array(self.bounds)
        if shards == 1:
            return [Share(self.ids, slice(None), bounds)]
        owners = shards_of_rows(self.ids, shards)
        order = np.argsort(owners, kind="stable")  # a radix sort, for so small a type
        ends = itertools.accumulate(np.bincount(owners, minlength=shards).tolist(), initial=0)
        by_shard = [order[start:end] for start, end in itertools.pairwise(ends)]
        return [Share(self.ids[own], own, own.searchsorted(bounds)) for own in by_shard]


def end_to_end(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def by_width(specs: Iterable[TableSpec]) -> list[Specs]:
    alike: dict[int, list[TableSpec]] = {}
    for spec in specs:
        alike.setdefault(spec.dim, []).append(spec)
    return [*map(tuple, alike.values())]


class RowPayload(Payload):
    """A share's rows of a section, as `dtype`."""

    def __init__(self, section: Section, share: Share, dtype: DType = FLOAT32) -> None:
        self._positions, self._rows = share.positions, section.rows
        super().__init__([], dtype, len(share.ids) * section.rows.shape[1] * dtype.itemsize)

    def direct_buffers(self) -> list[memoryview] | None:
        if not isinstance(self._positions, slice) or self.dtype != FLOAT32:
            return None
        return [self._rows[self._positions].reshape(-1).view(BYTE).data]

    def gather(self, data: Array) -> Array:
        rows = data.view(self.dtype).reshape(-1, self._rows.shape[1])
        if isinstance(self._positions, slice) or self.dtype != FLOAT32:
            rows[:] = self._rows[self._positions]
        else:  # any mode but the default spares a copy
            self._rows.take(self._positions, axis=0, out=rows, mode="clip")
        return data

    def scatter(self, data: Array) -> None:
        whole_row = np.dtype((np.void, self._rows.shape[1] * FLOAT32.itemsize))
        self._rows.reshape(-1).view(whole_row)[self._positions] = data.view(whole_row)


Frame = Sequence[tuple[Section, Share]]


def _is_batch(groups: Sequence[Specs]) -> bool:
    """A single table goes in a TableCall, which shards of every release take."""
    return len(groups) > 1 or len(groups[0]) > 1


def sent_in(frame: Frame, values: DType | None) -> Payload:
    """The ids and, if a type is given for them, the rows."""
    is_batch, parts = _is_batch([section.specs for section, _ in frame]), []
    for section, share in frame:
        if is_batch:
            parts.append(payload_of(share.bounds[1:] - share.bounds[:-1]))
        parts.append(payload_of(share.ids))
        if values is not None:
            parts.append(rows := RowPayload(section, share, values))
            if is_batch and (padding := -rows.size % INT64.itemsize):
                parts.append(payload_of(np.zeros(padding, BYTE)))
    return Joined.of(parts)


def received_in(frame: Frame) -> Payload:
    return Joined.of([RowPayload(section, share) for section, share in frame])


@functools.lru_cache(maxsize=1 << 14)
def table_message(spec: TableSpec, action: "pb.TableCall.Action", **fields: Any) -> bytes:
    request = pb.Request(table_call=pb.TableCall(action=action, table=spec.message, **fields))
    return request.SerializeToString()


@functools.lru_cache(maxsize=256)
def rows_message(
    groups: tuple[Specs, ...],
    action: "pb.TableCall.Action",
    settings: tuple[int, ...] = (),
    **fields: Any,
) -> bytes:
    """For a frame with these sections. `settings` has a number for each of their tables."""
    if not _is_batch(groups):
        return table_message(groups[0][0], action, settings=max(settings, default=0), **fields)
    batch, numbers = pb.TableBatch(action=action, **fields), iter(settings)
    for specs in groups:
        own = itertools.islice(numbers, len(specs))
        batch.groups.add(tables=[spec.message for spec in specs], settings=own)
    return pb.Request(table_batch=batch).SerializeToString()
