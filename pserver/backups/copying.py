"""Giving a new backup its first copy of a shard, while training goes on."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pserver.backups import changes
from pserver.backups.entries import Command, as_array, command
from pserver.backups.stream import RESIZING, Follower, Stream
from pserver.shard.shard import Shard
from pserver.storage.slab import Slab
from pserver.storage.tables.snapshot import Snapshot
from pserver_proto.errors import UnavailableError
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import BYTE, Array
from pserver_proto.service_pb2 import ShardInfo

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table

_BACKLOG = 4 << 20
_RETRY_SECONDS = 0.1
# Changes to tables are held until the backup has the rows. They may take this share of the bytes
# that are copied, and then this share of those that are passed on, so that the backup catches up.
_SHARE_OF_ROWS, _SHARE_OF_HELD = 1 / 4, 1 / 2


class FirstCopy:
    """Tables are copied as they were at one instant. Each slab is copied between two changes."""

    def __init__(self, shard: Shard, stream: Stream, follower: Follower) -> None:
        self._shard, self._stream = shard, stream
        self._follower, self._feed = follower, follower.feed

    def run(self) -> None:
        """Returns once the follower is complete. Raises UnavailableError if its feed ends."""
        self._prepare()
        while not self._copy():
            self._feed.require_open()
            time.sleep(_RETRY_SECONDS)
        self._feed.await_applied()
        self._follower.is_awaited = True
        self._feed.await_applied()

    def _put(self, described: Command, share: float = 0) -> None:
        self._feed.put(entry := described.encode())
        self._pace(share * entry.size)

    def _pace(self, credit: float) -> None:
        with self._stream.monitor.lock:
            self._follower.credit += credit
        self._feed.await_backlog(_BACKLOG)
        self._feed.require_open()

    def _prepare(self) -> None:
        """Compiling and finding memory take the backup seconds, so no snapshot is open yet."""
        self._put(command("compile_for_parameters", _listing(self._shard.parameters() or ())))
        for table in self._shard.tables:
            spec = as_array(table.spec.message)
            self._put(command("prepare_table", spec, table=id(table), rows=len(table.rows)))
        self._feed.await_applied()

    def _copy(self) -> bool:
        """False, with nothing sent, while a table is being loaded."""
        shard = self._shard
        with shard.between_attempts():
            staging, model = shard.parameter_stores
            with ExitStack() as snapshots:
                with shard.definitions.lock, shard.job.paused():
                    if shard.is_resizing:
                        raise UnavailableError(RESIZING)
                    if any(load.rows is not None for load in shard.loads):
                        return False
                    self._follower.held, self._follower.slabs = [], 0 if model else math.inf
                    self._stream.attach(self._follower)
                    rows = self._begin_tables(snapshots)
                while rows:  # tables take turns, since each gathers a backlog while it waits
                    rows = [sender for sender in rows if next(sender, False)]
            self._pass_on_held()
            for spec, blocks in staging.contents():
                self._put(changes.declare_parameter(spec))
                for number, values in blocks:
                    self._put(changes.fill_parameter(spec, number, values.view(BYTE).copy()))
            if model:
                self._put(command("adopt_model", _listing(model.specs.values())))
                for slab in model.slabs:
                    self._copy_slab(slab)
            self._follower.slabs = math.inf
        return True

    def _begin_tables(self, stack: ExitStack) -> list[Iterator[bool]]:
        commands = [changes.put_table(spec, None) for spec in self._shard.tables.dropped.values()]
        senders = []
        for table in self._shard.tables:
            commands += changes.put_table(table.spec, table), _begin_table(table)
            for key, snapshot in stack.enter_context(table.snapshots()).items():
                store = table.stores[key]
                end = command(
                    "end_rows", table=id(table), store=key, stamp=store.stamp, clock=store.clock
                )
                senders.append(self._send_rows(table, key, snapshot, end))
        for described in [*commands, command("end_tables")]:
            self._feed.put(described.encode())
        return senders

    def _send_rows(
        self, table: "Table", store: str, snapshot: Snapshot, end: Command
    ) -> Iterator[bool]:
        named = {"table": id(table), "store": store, "rows": snapshot.rows}
        while chunks := table.take(snapshot):
            for chunk in chunks:
                columns = {name: a for name, a in chunk._asdict().items() if a is not None}
                placing = command("place_rows", *columns.values(), columns=[*columns], **named)
                self._put(placing, _SHARE_OF_ROWS)
            yield True
        self._feed.put(end.encode())

    def _pass_on_held(self) -> None:
        follower = self._follower
        while True:
            with self._stream.monitor.lock:
                entries = follower.held
                if not entries:
                    follower.held, follower.credit = None, math.inf
                    return
                follower.held, follower.credit = [], 0
            entries.reverse()
            while entries:
                self._feed.put(entry := entries.pop())
                self._pace(_SHARE_OF_HELD * entry.size)

    def _copy_slab(self, slab: Slab) -> None:
        with slab.changing("copy"):
            named = {"slab": slab.number, "spans": slab.whole, "stamp": slab.stamp}
            for slot, values in slab.slots().items():
                self._feed.put(command("write_slab", values, slot=[slot], **named).encode())
            rounded, stamp = (
                ([slab.rounded.values.copy()], slab.rounded.stamp) if slab.rounded else ([], 0)
            )
            end = command(
                "end_slab", *rounded, slab=slab.number, writes=slab.writes, rounded_stamp=stamp
            )
            self._feed.put(end.encode())
            self._follower.slabs = slab.number + 1
        self._pace(0)


def _listing(specs: Iterable[ParameterSpec]) -> Array:
    return as_array(ShardInfo(parameters=[spec.to_proto() for spec in specs]))


def _begin_table(table: "Table") -> Command:
    rows = table.rows
    ends, removals, removed = rows.history.save(rows.stamp)
    return command(
        "begin_table",
        removed,
        table=id(table),
        steps=table.steps,
        is_vacant=table.is_vacant,
        states=rows.layout.states,
        tally=vars(rows.tally),
        ends=[*ends.items()],
        removals=removals,
    )
