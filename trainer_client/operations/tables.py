"""The rows of a job's embedding tables, as a client reaches them outside a push."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto import release
from pserver_proto.errors import OutdatedError
from pserver_proto.lanes.payload import NOTHING, Call, Inbox, payload_of
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from trainer_client.cluster.shards import Shards
from trainer_client.operations.row_frames import (
    Frame,
    Section,
    Specs,
    by_width,
    received_in,
    rows_message,
    sent_in,
    table_message,
)
from trainer_client.operations.table_definitions import Definitions, Listed
from trainer_client.rows import Rows, as_ids, as_rows

_FRAME_BYTES = 512 << 10  # of rows; the shard gathers one frame while the client takes another
_SCAN_IDS = 1 << 16  # in one reply, on average at most
_TRIES = 3

T = TypeVar("T")


def until_not_outdated(action: Callable[[], T]) -> T:
    """Start a scan or a load again, a few times, if a shard loses its place."""
    for _ in range(_TRIES - 1):
        with suppress(OutdatedError):
            return action()
    return action()


class Tables(Definitions):
    """`run` takes a list of calls for each shard."""

    def __init__(
        self,
        shards: Shards,
        run: Callable[[Sequence[list[Call]]], object],
        attempt: Callable[[], int],
    ) -> None:
        super().__init__(shards, attempt)
        self.run = run

    @property
    def has_batches(self) -> bool:
        return self.shards.have(release.TABLES_IN_SERVICE)

    def read(self, wanted: Mapping[str, Any], *, create: bool) -> dict[str, Array]:
        ids = {name: as_ids(own, name) for name, own in wanted.items()}
        return self.using([*ids], lambda specs: self._read(specs, ids, create=create))

    def _read(
        self, specs: list[TableSpec], ids: dict[str, Array], *, create: bool
    ) -> dict[str, Array]:
        batches, found = self.has_batches, ids.copy()
        pieces: list[list[Any]] = [[] for _ in range(self.shard_count)]
        for group in by_width(specs) if batches else [(spec,) for spec in specs]:
            flats = [ids[spec.name].ravel() for spec in group]
            rows = np.empty((sum(map(len, flats)), group[0].dim), FLOAT32)
            section, size = Section.of(group, flats, rows), _rows_in_a_frame(group, creates=create)
            for own, share in zip(pieces, section.deal(self.shard_count), strict=True):
                own += [(section, piece) for piece in share.cut(size)]
            for spec, (start, stop) in zip(group, itertools.pairwise(section.bounds), strict=True):
                found[spec.name] = rows[start:stop].reshape(*ids[spec.name].shape, spec.dim)
        action = pb.TableCall.USE if create else pb.TableCall.READ

        def call(frame: Frame) -> Call:
            message = rows_message(tuple([section.specs for section, _ in frame]), action)
            return Call(message, sent_in(frame, None), received_in(frame))

        self.run([[*map(call, _packed(own, _FRAME_BYTES * batches))] for own in pieces])
        return found

    def write(self, name: str, ids: Any, values: Any) -> None:
        def write(specs: list[TableSpec]) -> None:
            (spec,) = specs
            message = table_message(spec, pb.TableCall.WRITE, attempt=self.attempt())
            self.run(self._calls(spec, message, *as_rows(ids, values, spec, "new values")))

        self.using([name], write)

    def delete(self, name: str, ids: Any) -> None:
        flat = as_ids(ids, name).ravel()
        self.shards.require(release.TABLES_IN_SERVICE, "delete_rows")

        def delete(specs: list[TableSpec]) -> None:
            self.run(self._calls(specs[0], table_message(specs[0], pb.TableCall.DELETE), flat))

        self.using([name], delete)

    def _calls(
        self, spec: TableSpec, message: bytes, ids: Array, values: Array | None = None
    ) -> list[list[Call]]:
        """At least one for each shard, with its ids and any values."""
        section = Section.of((spec,), [ids], ids if values is None else values)
        size, dtype = _rows_in_a_frame((spec,), creates=True), None if values is None else FLOAT32
        return [
            [Call(message, sent_in([(section, piece)], dtype)) for piece in own.cut(size) or [own]]
            for own in section.deal(self.shard_count)
        ]

    def replace(
        self, spec: TableSpec, counts: Sequence[int], batches: Callable[[], Iterable[Rows]]
    ) -> None:
        """Give the table these rows in place of its own. `counts` are theirs, by shard."""
        if self.has_batches:
            load = secrets.randbits(63) + 1  # a shard that still has it goes on with it
            until_not_outdated(lambda: self._load(spec, load, counts, batches()))
            return
        clear = Call(table_message(spec, pb.TableCall.CLEAR, attempt=self.attempt()))
        self.run([[clear]] * self.shard_count)
        for batch in batches():
            self.write(spec.name, *batch)

    def _load(
        self, spec: TableSpec, load: int, counts: Sequence[int], batches: Iterable[Rows]
    ) -> None:
        begin, rows, end = (
            table_message(spec, action, attempt=self.attempt(), load=load)
            for action in (pb.TableCall.BEGIN_LOAD, pb.TableCall.LOAD_ROWS, pb.TableCall.END_LOAD)
        )
        first, *others = ([Call(begin, payload_of(np.array([count], INT64)))] for count in counts)
        idle: list[list[Call]] = [[]] * len(others)
        self.run([first, *idle])
        self.run([[], *others])
        for batch in batches:
            self.run(self._calls(spec, rows, *as_rows(*batch, spec, "values")))
        self.run([[], *[[Call(end)]] * len(others)])
        self.run([[Call(end)], *idle])

    def ids_of(self, table: Listed) -> Iterator[Array]:
        """Each id that has a row, a few at a time. None comes twice, even during training."""
        parts = 1 << (max(table.rows) // _SCAN_IDS).bit_length()
        for part in range(parts):
            message = table_message(table.spec, pb.TableCall.SCAN, part=part, parts=parts)
            inboxes = [Inbox() for _ in range(self.shard_count)]
            self.run([[Call(message, NOTHING, inbox)] for inbox in inboxes])
            for inbox in inboxes:
                yield inbox.data.view(INT64)


def _rows_in_a_frame(specs: Specs, *, creates: bool) -> int:
    # A shard evicts no row that the frame at hand names, but cannot know those of the next.
    evicts = creates and any([spec.max_rows for spec in specs])  # noqa: C419 (a list is quicker)
    size = MAX_MESSAGE_BYTES // 4 if evicts else _FRAME_BYTES
    return size // max(specs[0].dim * FLOAT32.itemsize, 2 * INT64.itemsize)


def _packed(pieces: Frame, most_bytes: int) -> Iterator[Frame]:
    """Small pieces of different sections share a frame."""
    frame: list[Any] = []
    size = 0
    for section, share in pieces:
        size += (own := len(share.ids) * section.rows.shape[1] * FLOAT32.itemsize)
        if frame and (size > most_bytes or frame[-1][0] is section):
            yield frame
            frame, size = [], own
        frame.append((section, share))
    if frame:
        yield frame
