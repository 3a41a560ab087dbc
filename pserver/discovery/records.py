"""The record of which daemons hold a shard, and what any store for it must do."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from pserver.discovery.layouts import JobLayout
from pserver.flags import Settings
from pserver_proto.errors import StateError
from pserver_proto.etcd.revisions import claimed_boot_id, revision_of, state_id_of
from pserver_proto.net.addresses import Address, parse_address


class Copy(NamedTuple):
    """A daemon as the holder of one state. If it gives that up, it goes on under another id."""

    id: str
    address: Address
    host: str


class Record(NamedTuple):
    """Each of `backups` has every change that the primary has acknowledged."""

    boot_id: str  # its revision is the epoch
    primary: Copy
    backups: tuple[Copy, ...] = ()
    changes: int = 0  # of this record, within the epoch
    version: int = 0  # the store's, for compare-and-swap
    is_lost: bool = False  # the store has lost it, and this daemon remembers it

    @property
    def epoch(self) -> int:
        return revision_of(self.boot_id)

    @property
    def copies(self) -> tuple[Copy, ...]:
        return self.primary, *self.backups

    @property
    def is_replaceable(self) -> bool:
        """As in Peer. A shard's first primary lends its id to the state."""
        has_just_taken_over = not self.changes and state_id_of(self.boot_id) != self.primary.id
        return bool(self.backups) or has_just_taken_over

    def with_backups(self, backups: Iterable[Copy]) -> Self:
        return self._replace(backups=tuple(backups), changes=self.changes + 1)

    def taken_over_by(self, backup: Copy) -> "Record":
        """Other backups may be ahead of it or behind it, so they must copy it anew."""
        boot_id = claimed_boot_id(self.epoch + 1, state_id_of(self.boot_id))
        return Record(boot_id, backup, version=self.version)

    def to_json(self) -> str:
        copies = [copy._asdict() | {"address": str(copy.address)} for copy in self.copies]
        return json.dumps({"boot": self.boot_id, "changes": self.changes, "copies": copies})

    @classmethod
    def from_json(cls, text: str, version: int, where: object) -> Self:
        try:
            fields = json.loads(text)
            primary, *backups = (
                Copy(str(copy["id"]), parse_address(copy["address"]), str(copy["host"]))
                for copy in fields["copies"]
            )
            return cls(str(fields["boot"]), primary, (*backups,), int(fields["changes"]), version)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StateError(f"{where} is damaged; stop the job's daemons, and remove it") from None


class Records(ABC):
    """One daemon's access to a job's records. Methods raise UnavailableError if the store is away.

    Each copy also keeps a lease in the store. While that lasts, its shard is not rolled back.
    """

    def __init__(self) -> None:
        self.known: dict[int, Record] = {}  # the latest that was read, by index

    def read(self, indices: Iterable[int]) -> dict[int, Record]:
        wanted = list(indices)
        stored = self._fetch(wanted)
        for index in wanted:
            new, old = stored.get(index), self.known.get(index)
            if new and not (old and (new.epoch, new.changes) < (old.epoch, old.changes)):
                self.known[index] = new
            elif old:
                self.known[index] = old._replace(version=new.version if new else 0, is_lost=True)
        return {index: self.known[index] for index in wanted if index in self.known}

    @abstractmethod
    def _fetch(self, indices: list[int]) -> dict[int, Record]: ...

    @abstractmethod
    def swap(self, index: int, record: Record) -> None:
        """Write it if the store is still at its `version`. Read again to learn the outcome."""

    @abstractmethod
    def renew(self, copy: Copy) -> bool:
        """Begin or extend this daemon's lease. Returns whether there was one."""

    @abstractmethod
    def release(self, copy: Copy) -> None: ...

    @abstractmethod
    def has_lease(self, copy: Copy) -> bool:
        """As of the last `read`, at the earliest. Ask regularly: it may take a lease to tell."""

    @abstractmethod
    def layout(self) -> JobLayout | None:
        """None if nobody has said how many shards the job has."""

    def advertised(self, settings: Settings, bound: Address) -> Address:
        return settings.advertised(bound)

    def may_be_claimed(self, index: int) -> bool:
        """Whether an index that has no record is known to have no daemon either."""
        return True

    def last_epoch(self, index: int) -> int:
        return self.known[index].epoch if index in self.known else 0

    def list_as_spare(self, copy: Copy, *, is_spare: bool) -> None:  # noqa: B027
        """For the job's status, if the store has such a list."""

    def spares(self) -> list[Address]:
        return []
