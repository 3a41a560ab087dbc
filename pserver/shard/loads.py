"""Replacing all rows of a table, so that readers get the old ones or the new."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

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
class _Load:
    id: int
    table: "Table"
    heard: float
    rows: "RowStore | None" = None
    claimed: int = 0  # bytes
    lock: threading.Lock = field(default_factory=threading.Lock)  # held during each of its calls


class Loads:
    """A table has one open load at most. lane.proto describes the calls, which may be repeated."""

    def __init__(self, job: SharedJob, budget: Budget, uptime: Callable[[], float]) -> None:
        self._job, self._budget, self._uptime = job, budget, uptime
        self._open: dict[str, _Load] = {}
        self._monitor = Monitor()

    def close(self) -> None:
        self._monitor.close()

    def claimed_bytes(self, name: str) -> int:
        return load.claimed if (load := self._open.get(name)) else 0

    def take_turn(self, table: "Table", load_id: int) -> None:
        name = table.spec.name
        with self._monitor.lock:
            self._monitor.wait(lambda: name not in self._open or self._open[name].id == load_id)
            self._open.setdefault(name, _Load(load_id, table, self._uptime()))

    def begin(self, table: "Table", load_id: int, count: int) -> None:
        """After `take_turn`: make room for `count` rows."""
        with self._calling(table, load_id, begun=False) as load:
            if load.rows is not None:
                return
            rows = table.new_rows(room := Budget())
            size = room.limit = min(count, rows.limit or count) * rows.layout.row_bytes
            what = f"loading table {table.spec.name}"
            try:
                self._budget.claim(size, what)
                load.claimed = size
            except ExhaustedError:
                self._budget.claim(size - (freed := table.stored_bytes), what)
                self._budget.count(freed)
                load.claimed = size
                self._job.change(table.vacate)
            load.rows = rows

    def add(self, table: "Table", load_id: int, ids: Array, values: Array) -> None:
        with self._calling(table, load_id) as load:
            assert load.rows is not None
            table.fill(load.rows, ids, values)

    def end(self, table: "Table", load_id: int) -> None:
        with self._calling(table, load_id) as load:
            assert load.rows is not None
            self._job.change(table.replace, load.rows)
            self._discard(load)

    @contextmanager
    def _calling(self, table: "Table", load_id: int, *, begun: bool = True) -> Iterator[_Load]:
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
                        self._discard(load)
                        raise
                    load.heard = self._uptime()
                    return
        raise OutdatedError(f"the load of table {name} was given up, or its shard has restarted")

    def _discard(self, load: _Load) -> None:
        self._budget.count(-load.claimed)
        with self._monitor.lock:
            del self._open[load.table.spec.name]
            self._monitor.wake()

    def expire(self) -> None:
        """Give up the loads whose clients have been silent for a lease."""
        for name, load in self._open.copy().items():
            if load.lock.acquire(blocking=False):
                if self._open.get(name) is load and self._uptime() > load.heard + self._job.lease:
                    log.warning("gave up a load of table %s, whose client has gone silent", name)
                    self._discard(load)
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

    def _await_end(self, load: _Load) -> None:
        with self._monitor.lock:
            self._monitor.wait(lambda: self._open.get(load.table.spec.name) is not load)
