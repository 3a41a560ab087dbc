"""What a reader needs, beside the rows' stamps, to follow a store: its identity and removals."""

import secrets
from typing import NamedTuple, Self

import numpy as np

from pserver_proto.lane_pb2 import Position
from pserver_proto.model.tensors import INT64, Array

LOGGED_REMOVALS = 1 << 17
_EARLIER_HISTORIES = 16
_NO_IDS = np.empty(0, INT64)


class SavedHistory(NamedTuple):
    ends: dict[int, int]  # the latest stamp of this history, last, and of those that it continues
    removals: int
    removed: Array  # the latest of them


class History:
    """A restored store may give out a stamp a second time, so it always gets another `id`."""

    def __init__(self) -> None:
        self.id = secrets.randbits(63)
        self.removals = 0  # so far
        self._ends: dict[int, int] = {}
        self._logged = 0
        self._ring = _NO_IDS
        self._unbounded: list[Array] | None = None

    @classmethod
    def continuing(cls, saved: SavedHistory) -> Self:
        history = cls()
        history._ends = dict([*saved.ends.items()][-_EARLIER_HISTORIES:])
        history.removals = saved.removals - len(saved.removed)
        history.note_removals(saved.removed)
        return history

    @classmethod
    def same_as(cls, saved: SavedHistory) -> Self:
        """For a backup, whose stamps stay those of the store that was saved."""
        *earlier, (latest, _) = saved.ends.items()
        history = cls.continuing(saved._replace(ends=dict(earlier)))
        history.id = latest
        return history

    def save(self, stamp: int) -> SavedHistory:
        ends = self._ends | {self.id: stamp}
        return SavedHistory(ends, self.removals, self._latest(self._logged))

    def log_all(self, is_on: bool) -> None:
        """While it is on, `removed_after` reaches back to this call, however many rows go."""
        self._unbounded = [] if is_on else None

    def note_removals(self, ids: Array) -> None:
        if self._unbounded is not None:
            self._unbounded.append(ids)
        if len(ids) and not len(self._ring):
            self._ring = np.empty(LOGGED_REMOVALS, INT64)
        self.removals += len(ids)
        ids = ids[-LOGGED_REMOVALS:]
        self._ring[self._places(len(ids))] = ids
        self._logged = min(self._logged + len(ids), LOGGED_REMOVALS)

    def removed_since(self, position: Position) -> Array | None:
        """None if that is not known, or if the reader may have seen changes that are lost."""
        if position.history != self.id and position.seen > self._ends.get(position.history, -1):
            return None
        return self.removed_after(position.removals)

    def removed_after(self, removals: int) -> Array | None:
        if 0 <= (count := self.removals - removals) <= self._logged:
            return self._latest(count)
        ids = np.concatenate([_NO_IDS, *(self._unbounded or ())])
        return ids[-count:] if 0 < count <= len(ids) else None

    def _latest(self, count: int) -> Array:
        ids: Array = self._ring[self._places(count)]
        return ids

    def _places(self, count: int) -> Array:
        return np.arange(self.removals - count, self.removals) % LOGGED_REMOVALS
