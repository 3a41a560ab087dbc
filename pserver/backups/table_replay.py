"""The part of `Replay` that changes tables. Their rows lie in the same slots as the primary's, so
that evictions agree, and a scan can go on after a takeover."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from pserver.backups.changes import stores_of
from pserver.logic.round import Update
from pserver.shard.loads import Load
from pserver.shard.shard import Shard
from pserver.storage.memory import Budget
from pserver.storage.tables.history import History, SavedHistory
from pserver.storage.tables.snapshot import Chunk
from pserver_proto import model_pb2
from pserver_proto.errors import PServerError, StateError
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, Array

if TYPE_CHECKING:
    from pserver.storage.tables.group import TableGroup
    from pserver.storage.tables.store import RowStore
    from pserver.storage.tables.table import Table


class TableReplay:
    """A command for a table that has been dropped has changed nothing on the primary either."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self._change = shard, shard.journal.apply
        self._tables: dict[int, Table] = {}  # by their ids in the primary
        self._loads: dict[int, Load] = {}  # likewise
        self._prepared: dict[int, Table] = {}  # likewise
        self._begun = 0.0  # the uptime from which the idle times of arriving rows count

    def prepare_table(self, spec: Array, table: int, rows: int) -> None:
        built = self._prepared[table] = self.shard.tables.build(_spec(spec))
        built.rows.expect(rows)

    def end_tables(self) -> None:
        self._prepared.clear()

    def put_table(self, spec: Array, table: int | None = None, history: int = 0) -> None:
        parsed, built = _spec(spec), None
        if table is not None:
            built = self._prepared.pop(table, None)
            if not built or built.spec.message != parsed.message:
                built = self.shard.tables.build(parsed)
            self._tables[table], built.rows.history.id = built, history
        self._change(self.shard.tables.put, parsed, built)

    def remove_table(self, name: str) -> None:
        self._change(self.shard.tables.remove, name)

    def finish_drops(self) -> None:
        """For a takeover. A table loses its name in one change, and its rows in a later one."""
        for table in self._tables.values():
            if self.shard.tables.get(table.spec.name) is not table:
                self._change(table.alter, table.spec.dropped())

    # Changes to one table

    def _change_table(self, action: str, *arguments: Any, table: int, history: int) -> None:
        if own := self._tables.get(table):
            self._change(getattr(own, action), *arguments)
            own.rows.history.id = history
            if own.spec.is_dropped:
                del self._tables[table]

    def alter_table(self, spec: Array, **named: int) -> None:
        self._change_table("alter", _spec(spec), **named)

    def delete_rows(self, ids: Array, **named: int) -> None:
        self._change_table("delete", ids, **named)

    def remove_oldest(self, counts: list[int], **named: int) -> None:
        self._change_table("remove_oldest", *counts, **named)

    def clear_rows(self, **named: int) -> None:
        self._change_table("clear", **named)

    def vacate_rows(self, **named: int) -> None:
        self._change_table("vacate", **named)

    def replace_rows(self, **named: int) -> None:
        self._change_table("replace", self._loads[named["table"]].rows, **named)

    def begin_load(self, table: int, load: int, size: int) -> None:
        if own := self._tables.get(table):
            opened = self._loads[table] = self.shard.loads.take_turn(own, load)
            self._change(opened.begin_rows, size)

    def add_to_load(self, ids: Array, values: Array, table: int, load: int) -> None:
        if opened := self._loads.get(table):
            self._change(opened.add_rows, ids, values)

    def end_load(self, table: int, load: int) -> None:
        if opened := self._loads.pop(table, None):
            self.shard.loads.discard(opened)

    # Changes to a group

    def _change_group(
        self,
        change: Callable[["TableGroup"], None],
        tables: list[int],
        sizes: list[int],
        has_failed: bool,
    ) -> None:
        from pserver.storage.tables.group import TableGroup

        if not all(map(self._tables.__contains__, tables)):
            return
        group = TableGroup([self._tables[table] for table in tables])
        stores = stores_of(group.tables)
        if has_failed:
            with self._limited(stores, sizes), suppress(PServerError):
                change(group)
        else:
            change(group)
        if [store.stored_bytes for store in stores] != sizes:
            raise StateError(f"table {group.tables[0].spec.name} differs from the primary's")

    @contextmanager
    def _limited(self, stores: list["RowStore"], sizes: list[int]) -> Iterator[None]:
        """Each store is then full at just the point where it was on the primary."""
        for store, size in zip(stores, sizes, strict=True):
            store.move_to(Budget(size))
        yield
        for store in stores:
            store.move_to(self.shard.budget)

    def use_rows(self, bounds: Array, ids: Array, **named: Any) -> None:
        from pserver.storage.tables.group import Batch

        def use(group: "TableGroup") -> None:
            unread = np.empty((len(ids), group.tables[0].spec.dim), FLOAT32)
            self._change(group.use, Batch(bounds, ids, unread))

        self._change_group(use, **named)

    def write_rows(self, *batch: Array, **named: Any) -> None:
        from pserver.storage.tables.group import Batch

        self._change_group(lambda group: self._change(group.write, Batch(*batch)), **named)

    def update_rows(self, *arrays: Array, updates: Any, rules: Any, **named: Any) -> None:
        def update(group: "TableGroup") -> None:
            self._change(group.apply, *row_updates(group, arrays, updates, rules))

        self._change_group(update, **named)

    # The first copy

    def begin_table(
        self,
        removed: Array,
        table: int,
        steps: int,
        is_vacant: bool,
        states: list[str],
        tally: dict[str, int],
        ends: list[tuple[int, int]],
        removals: int,
    ) -> None:
        own = self._tables[table]
        own.steps, own.is_vacant, self._begun = steps, is_vacant, self.shard.uptime()
        vars(own.rows.tally).update(tally)
        own.rows.history = History.same_as(SavedHistory(dict(ends), removals, removed))
        if tuple(states) != own.rows.layout.states:
            own.rows.widen(tuple(states))

    def place_rows(self, *arrays: Array, table: int, store: str, rows: int, columns: Any) -> None:
        chunk = Chunk(**dict.fromkeys(Chunk._fields) | dict(zip(columns, arrays, strict=True)))  # type: ignore[arg-type]
        self._tables[table].stores[store].place(chunk, rows, self._begun)

    def end_rows(self, table: int, store: str, stamp: int, clock: int) -> None:
        self._tables[table].stores[store].end_placing(stamp, clock)


def row_updates(
    group: "TableGroup", arrays: Sequence[Array], updates: Any, rules: Any
) -> list[Update]:
    from pserver.storage.tables.group import Batch, RowGradient

    batches = [Batch(*arrays[start : start + 3]) for start in range(0, len(arrays), 3)]
    own: list[Any] = [table.spec.optimizer for table in group.tables]
    pushed = [own[number].for_push(None, settings) for number, settings in rules]
    return [
        Update([(w, RowGradient(batches[b], k, pushed[r])) for w, b, k, r in gradients], *rest)
        for gradients, *rest in updates
    ]


def _spec(data: Array) -> TableSpec:
    return TableSpec.from_proto(model_pb2.Table.FromString(data.tobytes()))
