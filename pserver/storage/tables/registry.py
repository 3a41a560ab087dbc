"""A shard's tables by name."""

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pserver.storage.memory import Budget
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.limits import MAX_TABLES
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import TableSpec

if TYPE_CHECKING:
    from pserver.storage.tables.table import Table


class Tables:
    """Thread-safe. Looking at it takes no lock, so it never waits for training."""

    def __init__(self, place: Place, budget: Budget) -> None:
        self._place, self._budget = place, budget
        self._tables: dict[str, Table] = {}  # replaced, and never changed
        # An initialiser's work, which must go if another takes over.
        self._declared: set[str] = set()
        self._filled: set[str] = set()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator["Table"]:
        return iter(self._tables.values())

    def get(self, name: str) -> "Table | None":
        return self._tables.get(name)

    def row_counts(self) -> dict[str, int]:
        return {table.spec.name: len(table.rows) for table in self}

    def require_free(self, name: str) -> None:
        if name in self._tables:
            raise InvalidArgumentError(f"{name} is a table, so it cannot be a parameter")

    def build(self, spec: TableSpec) -> "Table":
        """An empty table, to `add`. The first takes seconds, since it loads the kernels."""
        from pserver.storage.tables.table import Table

        return Table(spec, self._place, self._budget)

    def add(self, table: "Table") -> "Table":
        """Returns the table that has its name from now on, which may be an earlier one."""
        name = table.spec.name
        with self._lock:
            if name not in self._tables:
                if len(self._tables) >= MAX_TABLES:
                    raise ExhaustedError(f"table {name} is past the limit of {MAX_TABLES}")
                self._tables = self._tables | {name: table}
            return self._tables[name]

    def note_declared(self, name: str, *, provisional: bool) -> None:
        with self._lock:
            (self._declared.add if provisional else self._declared.discard)(name)

    def note_filled_provisionally(self, name: str) -> None:
        with self._lock:
            self._filled.add(name)

    def discard_provisional(self) -> None:
        with self._lock:
            spoiled = [table for table in self if table.spec.name in self._declared | self._filled]
            self._tables = {n: t for n, t in self._tables.items() if n not in self._declared}
            self._declared, self._filled = set(), set()
        for table in spoiled:
            table.clear()
