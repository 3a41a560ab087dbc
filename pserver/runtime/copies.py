"""A daemon with --backups: a spare, then a backup or a primary, and after that a spare again."""

import logging
import secrets
from contextlib import ExitStack, closing, suppress

from pserver.backups.backup import Backup
from pserver.backups.primary import Primary
from pserver.backups.spare import Spare
from pserver.backups.standing import Standing
from pserver.checkpoints.files import storage_errors
from pserver.discovery.file_records import FileRecords
from pserver.discovery.layouts import JobLayout
from pserver.discovery.records import Copy, Records
from pserver.rpc.copies import BackupService, Locator, PrimaryService
from pserver.runtime.process import Process
from pserver.runtime.serving import FENCED, GIVEN_UP, Serving
from pserver.shard.shard import Shard
from pserver_proto.errors import InvalidArgumentError, PServerError, UnavailableError
from pserver_proto.machine.resources import machine_id
from pserver_proto.net.addresses import Address

log = logging.getLogger(__name__)

_SEEK_SECONDS = 0.15


class Copies:
    def __init__(self, process: Process) -> None:
        self._process, self._settings = process, process.settings
        self._records = self._open_records()
        self._has_started = False  # it has been a spare, a backup or a primary

    def _open_records(self) -> Records:
        settings = self._settings
        if settings.etcd:
            from pserver.discovery.etcd_records import EtcdRecords

            return EtcdRecords(settings, self._process.recorded_revision)
        folder = settings.records_folder
        assert folder
        with storage_errors(f"cannot keep the shards' records in {folder}"):
            return FileRecords(folder, settings.shards or 1, settings.etcd_lease)

    def run(self) -> int:
        """Returns the exit status."""
        process, status = self._process, FENCED
        process.server.start()
        address = self._address()
        while address and status == FENCED and not process.reason_to_stop():
            with ExitStack() as cleanup:
                status = self._hold_a_copy(address, cleanup)
            if status == FENCED:
                process.free_memory()
        if not address or status == FENCED:
            log.info("stopping %s", process.reason_to_stop())
        return 0 if status == FENCED else status

    def _address(self) -> Address | None:
        """None if the daemon stops first."""
        found: list[Address] = []

        def ask() -> bool:
            try:
                found.append(self._records.advertised(self._settings, self._process.server.address))
            except UnavailableError as error:
                if not outages:
                    log.warning("retrying etcd after an error: %s", error)
                outages.append(error)
            return bool(found)

        outages: list[Exception] = []
        self._process.wait(ask, _SEEK_SECONDS)
        return found[0] if found else None

    def _hold_a_copy(self, address: Address, cleanup: ExitStack) -> int:
        """Returns FENCED if the daemon ends up with no copy."""
        process, settings = self._process, self._settings
        copy = Copy(secrets.token_hex(8), address, machine_id())
        standing = Standing(self._records, copy, settings.etcd_lease, settings.label)
        cleanup.enter_context(closing(standing))
        process.server.offer(Locator(standing))
        cleanup.callback(process.serve_nothing)
        if process.metrics:
            process.metrics.etcd = standing if settings.etcd else None
        if not (layout := self._seek(standing)):
            return FENCED
        assert standing.place and standing.record
        was_spare, self._has_started = self._has_started, True
        is_primary = standing.record.primary == copy
        boot_id = standing.record.boot_id if is_primary else copy.id
        shard, move = process.new_shard(standing.place.shard, boot_id, layout), None
        if not is_primary:
            if not (backup := self._back_up(shard, standing)).has_taken_over:
                return FENCED
            shard, move = backup.shard, backup.move
        serving = Serving(process, shard, layout, cleanup)
        if is_primary:
            serving.restore(was_spare=was_spare)
        else:
            serving.take_over(move)
        primary = Primary(shard, standing, settings, process.reason_to_stop)
        cleanup.callback(primary.close)
        status = serving.run(primary, PrimaryService(primary))
        return FENCED if status == GIVEN_UP else status

    def _seek(self, standing: Standing) -> JobLayout | None:
        """The layout in which it has found a place, unless the daemon stops first."""
        process = self._process
        spare = Spare(standing, self._settings, process.memory, process.recorded_revision)
        has_place, is_announced, trouble = False, False, ""

        def seek() -> bool:
            nonlocal has_place, is_announced, trouble
            try:
                with suppress(UnavailableError):
                    has_place = spare.seek()
            except PServerError as error:
                # A wrong setting ends a daemon. Other errors do so only at its start.
                if isinstance(error, InvalidArgumentError) or not self._has_started:
                    raise
                if trouble != (trouble := str(error)):
                    log.warning("retrying after an error: %s", error)
            if spare.is_surplus and not has_place and not is_announced:
                is_announced = self._has_started = True
                process.announce("a spare")
            return has_place

        process.wait(seek, _SEEK_SECONDS)
        return spare.layout if has_place else None

    def _back_up(self, shard: Shard, standing: Standing) -> Backup:
        """Returns once it has ended, or the daemon stops."""
        process = self._process
        shard.budget.limit = None  # the primary decides what fits
        with closing(Backup(shard, standing, self._settings)) as backup:
            process.lanes.serve(backup)
            process.server.open_as_backup(
                BackupService(backup, process.lanes), shard.boot_id, shard.place
            )
            if process.metrics:
                process.metrics.backup = backup.status
            process.wait(lambda: backup.tick() or backup.is_in_sync)
            if backup.is_in_sync:
                process.announce(f"a backup of {shard.place}")
            process.wait(lambda: backup.has_ended or backup.tick())
            if process.is_cut_short and not backup.has_ended:
                backup.tick()  # if the primary has just died, this copy must be saved
        backup.shard.budget.limit = process.memory
        process.serve_nothing()
        return backup
