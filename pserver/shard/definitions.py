"""Creating, altering and dropping a shard's tables."""

import threading
from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING

from pserver.shard.shared_job import SharedJob
from pserver.storage.tables.registry import Tables
from pserver_proto.errors import unknown_table
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import require_one_kind
from pserver_proto.model.table_specs import TableSpec

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


class Definitions:
    """`parameters` gives the names that tables cannot have."""

    def __init__(
        self, place: Place, tables: Tables, job: SharedJob, parameters: Callable[[], Container[str]]
    ) -> None:
        self.record: Callable[[TableSpec], None] = lambda spec: None
        """Gets each later generation before it takes effect, to make it outlast a rollback."""
        self._place, self._tables, self._job, self._parameters = place, tables, job, parameters
        self.lock = threading.Lock()  # held while a name passes from one table to another

    def table(self, spec: TableSpec) -> "Table":
        """The one that a call names. It is created if the shard has never had it."""
        while (table := self._tables.get(spec.name)) is None:
            self.require_not_dropped([spec.name])
            with self.lock:
                if self._tables.spec(spec.name) is None:
                    self._adopt(spec, records=False)
        table.spec.require_same_rows(spec)
        return table

    def require_not_dropped(self, names: Iterable[str]) -> None:
        for name in names if self._tables.dropped else ():
            if name in self._tables.dropped:
                raise unknown_table(name, was_dropped=True)

    def declare(self, spec: TableSpec) -> bool:
        """Returns whether it has created the table."""
        with self.lock:
            held = self._tables.spec(spec.name)
            if held and not held.is_dropped:
                held.require_declared(spec)
                return False
            self._adopt(spec.after(held) if held else spec, records=held is not None)
            return True

    def define(self, spec: TableSpec) -> TableSpec:
        """Take `spec` if its generation is higher, and return the one in force."""
        spec.row_limit(self._place)
        with self.lock:
            held = self._tables.spec(spec.name)
            if held and held.generation >= spec.generation:
                spec = held  # a takeover may have cut its trimming short
            else:
                self._adopt(spec, records=True)
        table = self._tables.get(spec.name)
        while table and table.needs_trim():
            self._job.change(table.trim)
        return spec

    def _adopt(self, spec: TableSpec, *, records: bool) -> None:
        old, new = self._tables.get(spec.name), None
        is_kept = old is not None and spec.keeps_rows_of(old.spec)
        if not is_kept and not spec.is_dropped:
            require_one_kind(spec.name, spec.kind, self._parameters())
            new = self._tables.build(spec)
        if records and self._job.initialized:  # until then, a restart loses the whole job
            self.record(spec)
        if not is_kept:
            self._job.change(self._tables.put, spec, new)
        if old:
            self._job.change(old.alter, spec if is_kept else old.spec.dropped())

    def expire_rows(self) -> None:
        """Call it several times a second. Tables take turns, in case one has many to remove."""
        due = [table for table in self._tables if table.spec.ttl is not None]
        while due := [table for table in due if table.needs_trim()]:
            for table in due:
                self._job.change(table.trim)
