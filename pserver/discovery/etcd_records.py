"""Records in etcd. Each is written together with the claim that clients follow."""

import time
from collections.abc import Callable

from pserver.discovery.etcd_layouts import KnownLayout, open_directory
from pserver.discovery.layouts import JobLayout
from pserver.discovery.records import Copy, Record, Records
from pserver.discovery.registration import choose_address
from pserver.flags import Settings
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.etcd.directory import Claim, View
from pserver_proto.net.addresses import Address


class EtcdRecords(Records):
    """`recorded_revision` is as for Registration."""

    def __init__(self, settings: Settings, recorded_revision: Callable[[int], int]) -> None:
        super().__init__()
        self.directory = open_directory(settings)
        self._layout = KnownLayout(self.directory, settings.shards)
        self._seconds, self._recorded_revision = settings.etcd_lease, recorded_revision
        self._view, self._lease = View(), 0
        self._absent_since: dict[int, float] = {}

    def layout(self) -> JobLayout | None:
        self._fetch([])
        return self._layout.value

    def _fetch(self, indices: list[int]) -> dict[int, Record]:
        view = self._view = self.directory.read()
        self._layout.agree(view)
        records = {}
        for index in indices:
            if entry := view.entries.get(key := f"ps_record/{index}"):
                records[index] = Record.from_json(entry.value, entry.revision, f"{key} in etcd")
            claim, record = view.claims.get(index), records.get(index)
            if view.lease_on(index) and claim and claim.boot_id != (record and record.boot_id):
                raise InvalidArgumentError(
                    f"shard {index} of {self.directory.url} runs without --backups, at "
                    f"{claim.address}; give all of a job's daemons the same --backups"
                )
        return records

    def swap(self, index: int, record: Record) -> None:
        claim = Claim(record.primary.address, record.boot_id)
        self.directory.swap_record(index, record.version, record.to_json(), claim, self._lease)

    def renew(self, copy: Copy) -> bool:
        etcd = self.directory.etcd
        if self._lease and etcd.renew(self._lease):
            return True
        lease = etcd.grant(self._seconds)
        self.directory.announce_copy(copy.id, copy.address, lease)
        self._lease = lease
        return False

    def release(self, copy: Copy) -> None:
        lease, self._lease = self._lease, 0
        if lease:
            self.directory.etcd.revoke(lease)

    def has_lease(self, copy: Copy) -> bool:
        return f"ps_copy/{copy.id}" in self._view.entries

    def advertised(self, settings: Settings, bound: Address) -> Address:
        self._fetch([])
        return choose_address(settings, bound, self.directory)

    def may_be_claimed(self, index: int) -> bool:
        """If etcd has lost its data, the index's primary gets time to write its record again."""
        since = self._absent_since.setdefault(index, now := time.monotonic())
        return not self._recorded_revision(index) or now - since >= self._seconds / 2

    def last_epoch(self, index: int) -> int:
        claim = self._view.claims.get(index)
        return max(super().last_epoch(index), claim.revision if claim else 0)

    def list_as_spare(self, copy: Copy, *, is_spare: bool) -> None:
        if is_spare:
            self.directory.offer_spare(self._view, copy.id, copy.address, self._lease)
        else:
            self.directory.withdraw_spare(self._view, copy.id)

    def spares(self) -> list[Address]:
        return self._view.spares
