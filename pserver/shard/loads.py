"""Replacing all rows of a table, so that readers get the old ones or the new."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, TypeVar, TypeVarTuple

from pserver.shard.journal import Journal
from pserver.shard.monitor import Monitor
from pserver.shard.shared_job import SharedJob
from pserver.storage.memory import Budget
from pserver.storage.tables.vacancy import VacantError
from pserver_proto.errors import ExhaustedError, InvalidArgumentError, OutdatedError
from pserver_proto.model.tensors import Array

if TYPE_CHECKING:
    from pserver.storage.tables.store import RowStore
    from pserver.storage.tables.table import Table

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@dataclass
class Load:
    kind: ClassVar[str] = "load"

    id: int
    table: "Table"
    budget: Budget
    heard: float
    rows: "RowStore | None" = None
    claimed: int = 0  # bytes
    lock: threading.Lock = field(default_factory=threading.Lock)  # held during each of its calls

    # Changes, which only the journal calls

    def changing(self, action: str) -> AbstractContextManager[object]:
        return nullcontext()

    def begin_rows(self, size: int) -> None:
        """`size` is counted whatever the budget's limit."""
        self.rows, self.claimed = self.table.new_rows(Budget(size)), size
        self.budget.count(size)

    def add_rows(self, ids: Array, values: Array) -> None:
        assert self.rows is not None
        self.table.fill(self.rows, ids, values)

    def close(self) -> None:
        self.budget.count(-self.claimed)


class Loads:
    """A table has one open load at most. lane.proto describes the calls, which may be repeated."""

    def __init__(
        self, job: SharedJob, journal: Journal, budget: Budget, uptime: Callable[[], float]
    ) -> None:
        self._job, self._journal, self._budget, self._uptime = job, journal, budget, uptime
        self._open: dict[str, Load] = {}
        self._monitor = Monitor()

    def close(self) -> None:
        self._monitor.close()

    def __iter__(self) -> Iterator[Load]:
        return iter(self._open.copy().values())

    def renew(self) -> None:
        for load in self:
            load.heard = self._uptime()

    def claimed_bytes(self, name: str) -> int:
        return load.claimed if (load := self._open.get(name)) else 0

    def take_turn(self, table: "Table", load_id: int) -> Load:
        name = table.spec.name
        with self._monitor.lock:
            self._monitor.wait(lambda: name not in self._open or self._open[name].id == load_id)
            return self._open.setdefault(name, Load(load_id, table, self._budget, self._uptime()))

    def begin(self, table: "Table", load_id: int, count: int) -> None:
        """After `take_turn`: make room for `count` rows."""
        with self._calling(table, load_id, begun=False) as load:
            if load.rows is not None:
                return
            rows, what = table.rows, f"loading table {table.spec.name}"
            size = min(count, rows.limit or count) * table.spec.stores["rows"].row_bytes
            try:
                self._budget.claim(needed := size, what)
            except ExhaustedError:
                self._budget.claim(needed := size - table.stored_bytes, what)
            try:
                self._job.change(load.begin_rows, size)
            finally:
                self._budget.count(-needed)
            if needed < size:
                self._job.change(table.vacate)

    def add(self, table: "Table", load_id: int, ids: Array, values: Array) -> None:
        with self._calling(table, load_id) as load:
            self._job.change(load.add_rows, ids, values)

    def end(self, table: "Table", load_id: int) -> None:
        with self._calling(table, load_id) as load:
            assert load.rows is not None
            self._job.change(table.replace, load.rows)
            self.discard(load)
        while table.needs_trim():  # its cap may have been lowered meanwhile
            self._job.change(table.trim)

    @contextmanager
    def _calling(self, table: "Table", load_id: int, *, begun: bool = True) -> Iterator[Load]:
        """An error ends the load."""
        name = table.spec.name
        if load := self._open.get(name):
            with load.lock:
                if load.id == load_id and load.table is table and self._open.get(name) is load:
                    try:
                        if begun and load.rows is None:
                            raise InvalidArgumentError(f"the load of table {name} has not begun")
                        yield load
                    except BaseException:
                        self.discard(load)
                        raise
                    load.heard = self._uptime()
                    return
        raise OutdatedError(f"the load of table {name} was given up, or its shard has restarted")

    def discard(self, load: Load) -> None:
        self._journal.apply(load.close)
        with self._monitor.lock:
            del self._open[load.table.spec.name]
            self._monitor.wake()

    def expire(self) -> None:
        """Give up the loads whose clients have been silent for a lease."""
        for name, load in self._open.copy().items():
            if load.lock.acquire(blocking=False):
                if self._open.get(name) is load and self._uptime() > load.heard + self._job.lease:
                    log.warning("gave up a load of table %s, whose client has gone silent", name)
                    self.discard(load)
                load.lock.release()

    def read(self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Call a function that reads tables, once none of them lacks its rows because of a load."""
        while True:
            loading = self._open.copy()
            try:
                return function(*arguments)
            except VacantError as error:
                if not (load := loading.get(error.table) or self._open.get(error.table)):
                    raise
                self._await_end(load)

    def _await_end(self, load: Load) -> None:
        with self._monitor.lock:
            self._monitor.wait(lambda: self._open.get(load.table.spec.name) is not load)
