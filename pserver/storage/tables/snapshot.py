"""A store's rows as they were at one instant, handed out while training goes on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pserver_proto.model.tensors import FLOAT32, INT64, Array

_CHUNK_BYTES = 2 << 20
_BACKLOG_BYTES = 32 << 20


class Chunk(NamedTuple):
    """Copies of some rows. `used` and `idle` are there only if the store's layout has them."""

    ids: Array
    values: Array
    stamps: Array
    used: Array | None  # higher for a later use
    idle: Array | None  # seconds since that use
    slots: Array | None = None

    def select(self, rows: Array) -> "Chunk":
        return Chunk._make(None if column is None else column[rows] for column in self)


class StoreMark(NamedTuple):
    """Where a store stood at one instant."""

    history: int
    stamp: int
    clock: int
    removals: int


class Delta(NamedTuple):
    """How a store differs from an earlier StoreMark. Apply the removals first."""

    unchanged: Array  # by slot: the row has been neither changed nor used
    removed: Array  # ids

    @property
    def rows(self) -> int:
        return len(self.unchanged) - int(np.count_nonzero(self.unchanged))


def rows_in_a_chunk(shape: tuple[int, int]) -> int:
    return max(1, _CHUNK_BYTES // (FLOAT32.itemsize * math.prod(shape) + 2 * INT64.itemsize))


class Snapshot:
    """Gives out each row once, in no fixed order. The store's lock must be held.

    A sweep copies the rows a chunk at a time. A row that is about to change is copied at once, and
    the copy waits in a backlog. So the cost in memory is the backlog and a byte a row.
    """

    def __init__(
        self, skipped: Array, shape: tuple[int, int], copy: Callable[[Array], Chunk]
    ) -> None:
        """`skipped` says for each of the store's slots whether to leave it out, and is used up."""
        self.rows = len(skipped) - int(np.count_nonzero(skipped))
        self._copy, self._copied = copy, skipped
        self._swept = 0
        self._chunk_rows = rows_in_a_chunk(shape)
        self._backlog: list[Chunk] = []
        self._backlog_bytes = 0

    @property
    def is_behind(self) -> bool:
        """Whether changes should wait for the next `take`."""
        return self._backlog_bytes > _BACKLOG_BYTES

    def preserve(self, slots: Array) -> None:
        """Call it before the rows change, move or go. Slots may repeat, be negative or be new."""
        slots = slots[(slots >= self._swept) & (slots < len(self._copied))]
        slots = np.unique(slots[~self._copied[slots]])
        if len(slots):
            self._copied[slots] = True
            chunk = self._copy(slots)
            self._backlog.append(chunk)
            self._backlog_bytes += chunk.ids.nbytes + chunk.values.nbytes

    def take(self) -> list[Chunk]:
        """The next rows. The list is empty once all have been given out."""
        chunks, self._backlog, self._backlog_bytes = self._backlog, [], 0
        if self._swept < len(self._copied):
            start, stop = self._swept, min(self._swept + self._chunk_rows, len(self._copied))
            chunks.append(self._copy(start + np.flatnonzero(~self._copied[start:stop])))
            self._swept = stop
        return chunks
