"""Listing a table's rows, or what has changed in it since an earlier scan."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import xxhash

from pserver_proto import lane_pb2 as pb
from pserver_proto import release
from pserver_proto.errors import InvalidArgumentError, OutdatedError, StateError
from pserver_proto.lanes.payload import Call, Inbox, payload_of
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import BYTE, FLOAT32, INT64, Array
from trainer_client.operations.row_frames import table_message
from trainer_client.operations.tables import Tables
from trainer_client.transport.link import ResizedError

_PREFIX = "ps1-"
_FIELDS = ("history", "stamp", "removals", "seen")
_NO_IDS = np.empty(0, INT64)


class Chunk(NamedTuple):
    """Remove the rows of `removed`, and then set those of `ids` to `values`."""

    ids: Array
    values: Array
    removed: Array


def _digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


class _Cursor(NamedTuple):
    job: int  # a digest, as is the table
    table: int
    positions: Sequence[pb.Position]  # by shard

    def __str__(self) -> str:
        numbers = [getattr(position, field) for position in self.positions for field in _FIELDS]
        body = np.array([self.job, self.table, *numbers], INT64).tobytes()
        text = base64.urlsafe_b64encode(body + _digest(body).to_bytes(8)).decode()
        return _PREFIX + text.rstrip("=")

    @classmethod
    def parse(cls, given: object) -> "_Cursor":
        try:
            text = (given.decode() if isinstance(given, bytes) else given).strip()  # type: ignore[attr-defined]
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
            job, table, *numbers = np.frombuffer(data[:-8], INT64).tolist()
            rows = np.reshape(numbers, (-1, len(_FIELDS))).tolist()
            positions = [pb.Position(**dict(zip(_FIELDS, row, strict=True))) for row in rows]
            if str(cursor := cls(job, table, positions)) == text:
                return cursor
        except (ValueError, AttributeError):
            pass
        raise InvalidArgumentError(
            f"since={given!r:.60} is not a cursor, or is damaged; pass the `.cursor` of an earlier "
            "scan as it is, or None for the whole table"
        )


class Scan(Iterator[Chunk]):
    """The chunks of one scan. Apply them in order.

    If `whole` is True they list the whole table, and a reader drops all rows that they lack.
    """

    whole: bool

    def __init__(
        self,
        tables: Tables,
        turn: Callable[[], AbstractContextManager[object]],
        name: str,
        since: object,
    ) -> None:
        """`turn` gives the client's lock."""
        self._tables, self._turn = tables, turn
        self._cursor: str | None = None
        earlier = None if since is None else _Cursor.parse(since)
        tables.shards.require(release.TABLES_IN_SERVICE, "scan_rows")
        with turn():
            self._chunks = tables.using([name], lambda specs: self._start(specs[0], earlier))

    def __next__(self) -> Chunk:
        return next(self._chunks)

    @property
    def cursor(self) -> str:
        """For `since`, to get all that has changed after this scan began."""
        if self._cursor is None:
            raise StateError("a scan has a cursor only once all of its chunks have been taken")
        return self._cursor

    def _ask(self, action: "pb.TableCall.Action", sent: dict[int, Array]) -> dict[int, Array]:
        """`sent` and the result have the payloads by shard."""
        message, inboxes = table_message(self._spec, action), {shard: Inbox() for shard in sent}
        calls: list[list[Call]] = [[] for _ in range(self._tables.shard_count)]
        for shard, data in sent.items():
            calls[shard].append(Call(message, payload_of(data), inboxes[shard]))
        with self._turn():
            self._tables.run(calls)
        return {shard: inbox.data for shard, inbox in inboxes.items()}

    def _changes(self, sent: dict[int, Array]) -> dict[int, Array]:
        try:
            with self._turn():
                if self._layout != self._tables.shards.layout:
                    raise ResizedError
                return self._ask(pb.TableCall.SCAN_CHANGES, sent)
        except ResizedError:
            raise OutdatedError("the job was resized during the scan; scan it again") from None
        except InvalidArgumentError as error:  # the shard has other settings under this name
            raise OutdatedError(
                f"table {self._spec.name} was created again during the scan; scan it again, "
                "without `since`"
            ) from error

    def _start(self, spec: TableSpec, earlier: _Cursor | None) -> Iterator[Chunk]:
        self._spec, count = spec, self._tables.shard_count
        self._layout = self._tables.shards.layout
        fits = earlier and len(earlier.positions) == count
        since = earlier.positions if earlier and fits else [pb.Position()] * count
        sent = {n: np.frombuffer(own.SerializeToString(), BYTE) for n, own in enumerate(since)}
        replies = self._ask(pb.TableCall.START_SCAN, sent).values()
        starts = [pb.ScanStart.FromString(reply.tobytes()) for reply in replies]
        job, table = _digest(starts[0].job.encode()), _digest(spec.name.encode())
        if earlier and (earlier.job, earlier.table) != (job, table):
            other = "another job" if earlier.job != job else f"another table than {spec.name}"
            raise InvalidArgumentError(
                f"this cursor comes from {other}; pass since=None for the whole table"
            )
        self.whole = not all(start.continues for start in starts)
        stamps = [0 if self.whole else position.stamp for position in since]
        return self._walk(_Cursor(job, table, [s.position for s in starts]), starts, stamps)

    def _walk(
        self, cursor: _Cursor, starts: list[pb.ScanStart], stamps: list[int]
    ) -> Iterator[Chunk]:
        dim, positions = self._spec.dim, cursor.positions
        if not self.whole and (removed := b"".join(start.removed for start in starts)):
            yield Chunk(_NO_IDS, np.empty((0, dim), FLOAT32), np.frombuffer(removed, INT64).copy())
        for position in positions:
            position.seen = position.stamp
        below = {n: s.slots for n, s in enumerate(starts) if s.position.stamp > stamps[n]}
        while below := {shard: slot for shard, slot in below.items() if slot}:
            sent = {n: np.array([positions[n].history, stamps[n], below[n]]) for n in below}
            for shard, data in self._changes(sent).items():
                count = (len(data) - 2 * INT64.itemsize) // (
                    INT64.itemsize + dim * FLOAT32.itemsize
                )
                numbers = np.frombuffer(data, INT64, 2 + count)
                below[shard], positions[shard].seen = numbers[:2].tolist()
                if count:
                    values = data[numbers.nbytes :].view(FLOAT32).reshape(count, dim)
                    yield Chunk(numbers[2:], values, _NO_IDS)
        self._cursor = str(cursor)
