"""A shard's tables by name."""

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver_proto.errors import ExhaustedError
from pserver_proto.limits import MAX_TABLES
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import TableSpec

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


class Tables:
    """Reads take no lock. Once the shard serves, only the journal calls `put` and `remove`."""

    kind = "tables"

    def __init__(
        self, place: Place, budget: Budget, overflows: Overflows, uptime: Callable[[], float]
    ) -> None:
        self.place, self._context = place, (overflows, uptime)
        self._budget = budget
        self._tables: dict[str, Table] = {}
        self.dropped: dict[str, TableSpec] = {}
        self.removals = 0  # while it stands still, a name stays with its Table
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator["Table"]:
        return iter(self._tables.copy().values())

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def get(self, name: str) -> "Table | None":
        return self._tables.get(name)

    def spec(self, name: str) -> TableSpec | None:
        """The one in force, which may say that the table was dropped."""
        table = self._tables.get(name)
        return table.spec if table else self.dropped.get(name)

    def row_counts(self) -> dict[str, int]:
        return {table.spec.name: len(table.rows) for table in self}

    def build(self, spec: TableSpec) -> "Table":
        """An empty table to pass to `put`. The first call takes seconds to load the kernels."""
        from pserver.storage.tables.table import Table

        if spec.name not in self._tables and len(self._tables) >= MAX_TABLES:
            raise ExhaustedError(f"table {spec.name} is past the limit of {MAX_TABLES}")
        return Table(spec, self.place, self._budget, *self._context)

    def changing(self, action: str) -> threading.Lock:
        return self._lock

    def put(self, spec: TableSpec, table: "Table | None") -> None:
        """Give the name to this table, or with None mark it as dropped."""
        if table is None:
            self.dropped[spec.name] = spec
            self.remove(spec.name)
        else:
            is_replaced, self._tables[spec.name] = spec.name in self._tables, table
            self.removals += is_replaced
            self.dropped.pop(spec.name, None)

    def remove(self, name: str) -> None:
        self._tables.pop(name, None)
        self.removals += 1
