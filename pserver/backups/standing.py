"""One copy's lease, and its shard's record as that copy last read it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from pserver.discovery.records import Copy, Record, Records
from pserver.shard.monitor import Monitor
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.model.placement import Place
from pserver_proto.net.addresses import Address
from pserver_proto.service_pb2 import Copies

log = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 5
_RETRY_SECONDS = 0.2


class Standing:
    """A thread renews the lease, and rereads the record once the copy has a `place`.

    No rollback can have begun to serve before `confirmed_until`. A daemon that rolls back writes
    the record and then waits for this lease to end, and this copy renews it and then reads.
    """

    def __init__(self, records: Records, copy: Copy, lease: float, cluster: str) -> None:
        self.records, self.copy = records, copy
        self.place: Place | None = None
        self.record: Record | None = None
        self.confirmed_until = 0.0
        self.in_touch = True
        self.has_lapsed = False  # the keys under the lease are gone, until the next `swap`
        self.on_read: Callable[[], None] = lambda: None
        self._lease, self._cluster = lease, cluster
        self._lock = threading.RLock()  # for the store
        self._news, self._closed = Monitor(), threading.Event()
        threading.Thread(target=self._run, name="record", daemon=True).start()

    def _run(self) -> None:
        while not self._closed.wait(
            min(self._lease / _RENEWALS_PER_LEASE, 2) if self.in_touch else _RETRY_SECONDS
        ):
            with suppress(PServerError):
                self.refresh()

    @contextmanager
    def using_store(self) -> Iterator[Records]:
        with self._lock:
            if self._closed.is_set():
                raise UnavailableError("this daemon has given up its copy")
            try:
                yield self.records
            except PServerError as error:
                if self.in_touch:
                    log.warning(
                        "no takeover can happen until the record is within reach: %s", error
                    )
                self.in_touch = False
                raise
            if not self.in_touch:
                log.info("the record is within reach again")
            self.in_touch = True

    def refresh(self) -> None:
        with self.using_store() as records:
            started = time.monotonic()
            self.has_lapsed |= not records.renew(self.copy)
            if self.place:
                own, shards = self.place  # the others are read once, for when the store is away
                indices = [i for i in range(shards) if i == own or i not in records.known]
                self._note(records.read(indices).get(own), started)

    def _note(self, record: Record | None, renewed: float) -> None:
        with self._news.lock:
            self.record = record
            if record and record.primary == self.copy and not record.is_lost:
                self.confirmed_until = renewed + self._lease
            self._news.wake()
        self.on_read()

    @property
    def spares(self) -> list[Address]:
        return self.records.spares()

    def enter(self, place: Place, record: Record) -> None:
        self.place, self.record = place, record

    def swap(self, place: Place, record: Record) -> bool:
        """Whether `record`, with this copy as its primary, is now in force."""
        with self.using_store() as records:
            started = time.monotonic()
            records.renew(self.copy)
            records.swap(place.shard, record)
            found = records.read([place.shard]).get(place.shard)
            is_in_force = found is not None and found._replace(version=0) == record._replace(
                version=0, is_lost=False
            )
            if is_in_force:
                self.place, self.has_lapsed = self.place or place, False
            if self.place:
                self._note(found, started)
            return is_in_force

    def read(self, indices: Iterable[int]) -> dict[int, Record]:
        """Those that are known, if the store is out of reach."""
        with suppress(PServerError):
            if self.in_touch:
                with self.using_store() as records:
                    return records.read(indices)
        return self.records.known.copy()

    def describe(self, revision: int = -1, seconds: float = 0) -> Copies:
        """After waiting so long for an epoch above `revision`."""
        with self._news.lock:
            self._news.wait(lambda: self.record and self.record.epoch > revision, seconds)
            record, place = self.record, self.place
        if not (record and place):
            return Copies(copy=self.copy.id)
        return Copies(
            index=place.shard,
            shards=place.shards,
            cluster=self._cluster,
            boot=record.boot_id,
            primary=str(record.primary.address),
            backups=[str(backup.address) for backup in record.backups],
            copy=self.copy.id,
            is_primary=record.primary == self.copy,
        )

    def close(self) -> None:
        """Call it only once the copy can neither acknowledge a change nor take over."""
        self._closed.set()
        self._news.close()
        with self._lock, suppress(PServerError):
            self.records.release(self.copy)
