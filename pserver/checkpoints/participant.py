"""What every shard does for a checkpoint: hold a round, copy its state, write it."""

import json
import secrets
from contextlib import closing
from typing import NamedTuple

from pserver.checkpoints.dense import DenseCopy, SavedSlabs
from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.files import Writer, storage_errors
from pserver.checkpoints.manifest import FORMAT, DamagedError, Manifest, ShardEntry
from pserver.checkpoints.tables import SavedTables, TablesCopy
from pserver.logic.job import Report
from pserver.logic.queues import NO_QUEUES, SavedQueues
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import ExhaustedError, StateError
from pserver_proto.files.locations import Location, bytes_moved
from pserver_proto.model.specs import require_same_job

_ROUND_SECONDS = 300.0  # for rounds that have begun to end
_REPORT_SECONDS = 2.0  # for trainers to report their batches, which they do right after a push
_BASES = 8  # the copies that a later one may build on


class _Base(NamedTuple):
    dense: SavedSlabs | None = None
    tables: SavedTables | None = None


class _Instant(NamedTuple):
    """The job and its counts of changes, at the moment of a copy."""

    job: Report
    changes: int
    writes: int
    queues: SavedQueues


class Participant:
    def __init__(self, shard: Shard, directory: CheckpointDir | None) -> None:
        self._shard, self._job, self._directory = shard, shard.job, directory
        self._frozen = False
        self._queues = NO_QUEUES  # at the hold, so all shards' copies have the work that is done
        self._last: tuple[_Instant, ShardEntry] | None = None
        self._bases: dict[str, _Base] = {}  # by their holds

    @property
    def directory(self) -> CheckpointDir:
        if self._directory is None:
            raise StateError(f"{self._shard.place} was started without --checkpoint-dir")
        return self._directory

    def hold(self, request: pb.HoldRequest) -> pb.HoldResponse:
        shard, _ = self._shard, self.directory
        if request.index != shard.place.shard or request.shards not in (0, shard.place.shards):
            raise StateError(f"the address of shard {request.index} leads to {shard.place}")
        if request.releases:
            self._job.release_holds()
            return pb.HoldResponse()
        if self._frozen:
            raise StateError(f"{shard.place} is shutting down")
        job = self._job.report()
        require_same_job(shard.place, job.job_id if self._job.has_model else None, request.job)
        member = self._job.hold(request.hold)
        cursors = self._job.report().cursors if self._job.stopping else {}
        self._queues = self._job.copy_queues()
        changes = self._last[0].changes if self._last else 0
        return pb.HoldResponse(
            round=member.round,
            changed=shard.journal.count != changes or self._queues != self._saved_queues(),
            acknowledged={trainer: cursor.round for trainer, cursor in cursors.items()},
            format=FORMAT,
        )

    def _saved_queues(self) -> SavedQueues:
        return self._last[0].queues if self._last else self._job.restored_queues

    def snapshot(self, request: pb.SnapshotRequest) -> pb.SnapshotResponse:
        shard, base = self._shard, self._base(request.base)
        self._job.extend_hold(request.hold, request.round)
        with closing(TablesCopy(request.format or 1, base.tables)) as tables:
            try:
                folder = self.directory.folders.begun(request.folder)
                dense = DenseCopy(shard.model, shard.place, base.dense)
                instant = self._take(dense, tables, request)
            except MemoryError:
                raise ExhaustedError(f"{shard.place} has no memory for a snapshot") from None
            finally:
                self._job.leave(request.hold)
            shard.confirm()  # or an ousted primary could save changes that the job never had
            entry = self._write(folder, request, instant, dense, tables)
        self._last, job = (instant, entry), instant.job
        part = Manifest(job.job_id, job.policy, request.final, shard.model.specs, [entry])
        return pb.SnapshotResponse(manifest=json.dumps(part.to_json()))

    def _base(self, hold: str) -> _Base:
        """Shard 0 never goes back to an earlier one."""
        if hold not in self._bases:
            return _Base()
        self._bases = {hold: self._bases[hold]}
        return self._bases[hold]

    def _write(
        self,
        folder: Location,
        request: pb.SnapshotRequest,
        instant: _Instant,
        dense: DenseCopy,
        tables: TablesCopy,
    ) -> ShardEntry:
        shard, job = self._shard, instant.job
        # No two files have one name, so a chain's can share a folder, and none is written over.
        ending = f"{shard.place.shard}-{shard.boot_id}-{secrets.token_hex(4)}"
        writer = Writer(folder, ending, request.format or 1, shard.work)
        with (
            storage_errors(f"{shard.place} cannot write its checkpoint"),
            shard.work.doing(bytes_moved(folder, tables.size + dense.size)),
        ):
            rows = tables.write(writer)  # first, since they slow training until they are out
            slabs = dense.write(writer)
        self._bases = dict([*self._bases.items(), (request.hold, _Base(slabs, rows))][-_BASES:])
        return ShardEntry(
            shard.boot_id,
            job.version,
            job.lost,
            job.cursors,
            slabs.chain,
            tuple(rows.entries.values()),
            rows.chain,
            job.windows,
            instant.queues,
            tables.dropped,
            tables.uptime,
        )

    def _take(self, dense: DenseCopy, tables: TablesCopy, request: pb.SnapshotRequest) -> _Instant:
        job = self._job
        job.await_pushes(request.round, request.acknowledged, _ROUND_SECONDS)
        queues = self._queues
        if job.report().policy.mode == "sync":  # the batches of exactly the rounds that it holds
            job.await_reports(request.round, _REPORT_SECONDS)
            queues = queues._replace(loaders=job.copy_queues().loaders)
        job.pause()
        try:
            instant = _Instant(job.report(), self._shard.journal.count, job.writes, queues)
            dense.take()
            tables.take(self._shard.tables, self._shard.uptime())
            self._frozen = request.final and job.stopping
        finally:
            if not self._frozen:
                job.unpause()
        return instant

    def has_whole_pushes(self) -> bool:
        """Given `is_saved`, whether that checkpoint also has the other shards' parts of this one's
        pushes. A regular checkpoint can have caught them on their way."""
        manifest = self._last and self._newest_manifest()
        if not manifest or manifest.final:
            return True
        return {entry.version for entry in manifest.shards} == {self._job.report().version}

    def _newest_manifest(self) -> Manifest | None:
        try:
            return self.directory.newest_manifest()
        except (DamagedError, OSError):
            return None

    def is_saved(self) -> bool:
        """Whether the newest checkpoint has all that this shard has acknowledged.

        A final checkpoint has every push that the shard that asked for it has acknowledged. Each
        trainer can get at most one more push here, and that one never completes.
        """
        job, changes = self._job.report(), self._shard.journal.count
        has_queues = self._job.copy_queues() == self._saved_queues()
        if not changes and job.was_restored and has_queues:
            return True
        manifest = self._newest_manifest()
        if (
            not manifest
            or not self._last
            or not any(map(self._last[1].is_copy_of, manifest.shards))
        ):
            return False
        instant = self._last[0]
        unfinished = 1 if job.policy.mode == "sync" else len(instant.job.trainers)
        return (changes == instant.changes and has_queues) or (
            manifest.final
            and self._job.writes == instant.writes
            and job.version - instant.job.version <= unfinished
        )
