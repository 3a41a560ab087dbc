"""A daemon that holds no copy, and looks for a shard that needs it."""

import logging
import os
from collections.abc import Callable
from contextlib import closing

from pserver.backups import entries
from pserver.backups.standing import Standing
from pserver.discovery.layouts import JobLayout
from pserver.discovery.records import Copy, Record
from pserver.flags import Settings
from pserver.logic import hosts
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, StateError, UnavailableError
from pserver_proto.etcd.revisions import claimed_boot_id
from pserver_proto.model.placement import Place
from pserver_proto.net.channels import Channel

log = logging.getLogger(__name__)

_CALL_SECONDS = 1.0


class Spare:
    """It becomes the primary of a shard that has no living copy, or else a backup.

    `recorded_epoch` gives an index's highest epoch in the checkpoint folder.
    """

    def __init__(
        self,
        standing: Standing,
        settings: Settings,
        memory: int,
        recorded_epoch: Callable[[int], int],
    ) -> None:
        self.is_surplus = False  # no shard has had a place for it
        self.layout = JobLayout(0)  # in which it has found its place
        self._standing, self._settings, self._copy = standing, settings, standing.copy
        self._memory, self._recorded_epoch = memory, recorded_epoch
        self._replaced: Record | None = None  # by this daemon's own record
        self._has_compared = False
        self._refusal = ""

    def seek(self) -> bool:
        """Call it regularly until it returns True. The Standing then has a place and a record."""
        standing = self._standing
        standing.refresh()
        if not standing.place:
            with standing.using_store() as store:
                if (layout := store.layout()) is None:
                    return False
                index, self.layout = self._settings.index or 0, layout
                open_to_it = (
                    layout.places if self._settings.etcd else layout.places[index : index + 1]
                )
                records = store.read([place.shard for place in open_to_it])
            places = {place: records.get(place.shard) for place in open_to_it}
            if not self._claim(places):
                self._follow(places)
        with standing.using_store() as store:
            store.list_as_spare(self._copy, is_spare=self.is_surplus and not standing.place)
        # A copy may have renewed its lease just before its record was replaced.
        return bool(standing.place) and not (self._replaced and self._has_lease(self._replaced))

    def _claim(self, places: dict[Place, Record | None]) -> bool:
        def is_own(place: Place) -> bool:
            record = places[place]
            return record is not None and self._copy.address in [c.address for c in record.copies]

        for place in sorted(places, key=is_own, reverse=True):
            record = places[place]
            if record and record.primary == self._copy:  # the reply to its claim was lost
                self._standing.enter(place, record)
                return True
            if self._is_free(place, record, may_be_replaced=is_own(place)):
                with self._standing.using_store() as store:
                    epoch = max(store.last_epoch(place.shard), self._recorded_epoch(place.shard))
                boot_id, self._replaced = claimed_boot_id(epoch + 1, self._copy.id), record
                own = Record(boot_id, self._copy, version=record.version if record else 0)
                if self._standing.swap(place, own):
                    if record and not self.layout.is_joining(place.shard):
                        log.warning(
                            "no copy of %s is left, so it starts from a checkpoint, if any", place
                        )
                    return True
        self._replaced = None
        return False

    def _is_free(self, place: Place, record: Record | None, *, may_be_replaced: bool) -> bool:
        with self._standing.using_store() as store:
            if record is None:
                return store.may_be_claimed(place.shard)
            leases = [*map(store.has_lease, record.copies)]
        if any(leases) and not may_be_replaced:
            return False
        return all(map(self._is_gone, record.copies, leases))

    def _has_lease(self, record: Record) -> bool:
        with self._standing.using_store() as store:
            leases = [*map(store.has_lease, record.copies)]
        pairs = zip(record.copies, leases, strict=True)
        return any(has_lease and not self._is_gone(copy, has_lease) for copy, has_lease in pairs)

    def _is_gone(self, copy: Copy, has_lease: bool) -> bool:
        """A copy that answers lives, whatever its lease. One whose address another has is dead."""
        try:
            with closing(Channel(copy.address, self._settings.credentials)) as channel:
                return bool(
                    channel.call("Locate", pb.LocateRequest(), _CALL_SECONDS).copy != copy.id
                )
        except PServerError:
            return not has_lease

    def _follow(self, places: dict[Place, Record | None]) -> None:
        host, wanted = self._copy.host, self._settings.backups
        records = {place: record for place, record in places.items() if record}
        taken = {place: [copy.host for copy in record.copies] for place, record in records.items()}
        vacant = [place for place in records if hosts.has_place_for(host, taken[place], wanted)]
        have_answered = len(records) == len(places)
        for place in sorted(vacant, key=lambda place: hosts.need(host, taken[place], wanted)):
            is_fed = self._ask(place, records[place], is_check=False)
            if is_fed:
                self._standing.enter(place, records[place])
                return
            have_answered &= is_fed is not None
        for place, record in records.items():
            if not self._has_compared:
                self._ask(place, record, is_check=True)
        self.is_surplus |= have_answered

    def _ask(self, place: Place, record: Record, *, is_check: bool) -> bool | None:
        """Whether the primary has a place, or None if it is silent. Raises if flags differ."""
        candidate = pb.Candidate(
            address=str(self._copy.address),
            host=self._copy.host,
            pid=os.getpid(),
            flags=self._settings.shared_flags(place.shards),
            memory_limit_bytes=self._memory,
            entries_version=entries.VERSION,
            is_check=is_check,
        )
        request = pb.FollowRequest(copy=self._copy.id, candidate=candidate)
        channel = Channel(record.primary.address, self._settings.credentials, record.boot_id)
        try:
            with closing(channel):
                is_fed = bool(channel.call("Follow", request, _CALL_SECONDS).is_fed)
        except UnavailableError:
            return None
        except StateError as error:
            if not self._refusal:
                log.warning("this daemon cannot be a backup: %s", error)
            self._refusal, is_fed = str(error), False
        self._has_compared = True
        return is_fed
