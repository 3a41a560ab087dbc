"""A shard's tables by name."""

import threading
from collections.abc import Iterator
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
    """Reads take no lock. Once the shard serves, only the journal calls `add` and `remove`."""

    def __init__(self, place: Place, budget: Budget, overflows: Overflows) -> None:
        self._place, self._budget, self._overflows = place, budget, overflows
        self._tables: dict[str, Table] = {}  # replaced, and never changed
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator["Table"]:
        return iter(self._tables.values())

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def get(self, name: str) -> "Table | None":
        return self._tables.get(name)

    def row_counts(self) -> dict[str, int]:
        return {table.spec.name: len(table.rows) for table in self}

    def build(self, spec: TableSpec) -> "Table":
        """An empty table to pass to `add`. The first call takes seconds to load the kernels."""
        from pserver.storage.tables.table import Table

        return Table(spec, self._place, self._budget, self._overflows)

    def changing(self, action: str) -> threading.Lock:
        return self._lock

    def add(self, table: "Table") -> None:
        """If its name is taken, the earlier table stays."""
        name = table.spec.name
        if name not in self._tables:
            if len(self._tables) >= MAX_TABLES:
                raise ExhaustedError(f"table {name} is past the limit of {MAX_TABLES}")
            self._tables = self._tables | {name: table}

    def remove(self, name: str) -> None:
        self._tables = {other: table for other, table in self._tables.items() if other != name}
