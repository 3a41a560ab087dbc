"""What every shard does for a checkpoint: hold a round, copy its state, write it."""

import errno
import json
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pserver.checkpoints.dense import DenseCopy
from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.manifest import DamagedError, FileRecord, Manifest, ShardEntry
from pserver.checkpoints.tables import TablesCopy
from pserver.logic.members import Cursor, Member
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import DeadlineError, ExhaustedError, PServerError, StateError

_ROUND_SECONDS = 300.0  # for rounds that have begun to end


@contextmanager
def disk_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise (ExhaustedError if full else PServerError)(f"{what}: {error}") from None


@dataclass(frozen=True)
class _Instant:
    """The shard, at a copy."""

    version: int
    lost: int
    changes: int
    cursors: dict[str, Cursor]
    trainers: int


class Participant:
    def __init__(self, shard: Shard, directory: CheckpointDir | None) -> None:
        self._shard, self._gate, self._directory = shard, shard.gate, directory
        self._stopping = False
        self._frozen = False
        self._last: tuple[_Instant, ShardEntry] | None = None

    @property
    def directory(self) -> CheckpointDir:
        if self._directory is None:
            raise StateError(f"{self._shard.place} was started without --checkpoint-dir")
        return self._directory

    def stop(self) -> None:
        """Acknowledge no push that the final checkpoint could lack on any shard."""
        if self._gate.job.policy.mode != "sync":  # there, the checkpoint's own round sees to it
            self._gate.pause()
        with self._gate.locked():
            self._stopping = True

    def hold(self, request: pb.HoldRequest) -> pb.HoldResponse:
        shard, _ = self._shard, self.directory
        if request.index != shard.place.shard:
            raise StateError(f"the address of shard {request.index} leads to {shard.place}")
        if self._frozen:
            raise StateError(f"{shard.place} is shutting down")
        shard.require_job(request.job)
        with self._gate.locked() as job:
            guest = job.host(request.hold, "a checkpoint", time.monotonic() + job.lease)
            copied = self._last[0].changes if self._last else 0
            cursors = job.cursors() if self._stopping else {}
            return pb.HoldResponse(
                round=guest.round,
                changed=self._gate.changes != copied,
                acknowledged={trainer: cursor.round for trainer, cursor in cursors.items()},
            )

    def snapshot(self, request: pb.SnapshotRequest) -> pb.SnapshotResponse:
        shard = self._shard
        with self._gate.locked() as job:
            guest = job.members.get(request.hold)
            if guest is None or guest.is_trainer:
                raise StateError(f"the checkpoint's hold on {shard.place} has run out")
            guest.expires = math.inf
            job.advance(guest, request.round)
        with closing(TablesCopy()) as tables:
            try:
                folder = self.directory.partial(request.folder)
                dense = DenseCopy(shard.model, shard.place)
                instant = self._take(dense, tables, guest, request)
            except MemoryError:
                raise ExhaustedError(f"{shard.place} has no memory for a snapshot") from None
            finally:
                self._gate.drop(guest, "it was taken")
            entry = self._write(folder, instant, dense, tables)
        self._last = instant, entry
        part = Manifest(shard.job_id, job.policy, request.final, shard.model.specs, [entry])
        return pb.SnapshotResponse(manifest=json.dumps(part.to_json()))

    def _write(
        self, folder: Path, instant: _Instant, dense: DenseCopy, tables: TablesCopy
    ) -> ShardEntry:
        shard = self._shard
        # The boot keeps a daemon that has been replaced from writing over its successor's files.
        ending = f"{shard.place.shard}-{shard.boot}.safetensors"
        dense_path, rows_path = folder / f"shard-{ending}", folder / f"rows-{ending}"
        with disk_errors(f"{shard.place} cannot write its checkpoint"):
            if tables.entries:  # first, since they slow training until they are out
                tables.write(rows_path)
            dense.write(dense_path)
            return ShardEntry(
                shard.boot,
                instant.version,
                instant.lost,
                instant.cursors,
                FileRecord.of(dense_path),
                tuple(tables.entries),
                FileRecord.of(rows_path) if tables.entries else None,
            )

    def _take(
        self, dense: DenseCopy, tables: TablesCopy, guest: Member, request: pb.SnapshotRequest
    ) -> _Instant:
        gate = self._gate

        def is_due() -> bool:
            lacks_none = self._stopping or job.has_taken(request.acknowledged)
            return lacks_none and job.has_reached(guest.round)

        with gate.locked() as job:
            if not gate.wait(is_due, _ROUND_SECONDS):
                raise DeadlineError(f"a checkpoint waited too long for {job.waiting_for()}")
        gate.pause()
        try:
            with gate.locked():
                instant = _Instant(
                    job.version, job.lost, gate.changes, job.cursors(), job.trainer_count
                )
            dense.take()
            tables.take(self._shard.tables)
            self._frozen = request.final and self._stopping
        finally:
            if not self._frozen:
                gate.unpause()
        return instant

    def is_saved(self) -> bool:
        """Whether the newest checkpoint has all that this shard has acknowledged.

        A final checkpoint has every push that the shard that asked for it has acknowledged. Each
        trainer can get at most one more push here, and that one never completes.
        """
        gate = self._gate
        if not gate.changes and gate.job.was_restored:
            return True
        try:
            manifest = self.directory.newest_manifest()
        except (DamagedError, OSError):
            return False
        if (
            not manifest
            or not self._last
            or self._last[1].dense not in (entry.dense for entry in manifest.shards)
        ):
            return False
        instant = self._last[0]
        unfinished = 1 if gate.job.policy.mode == "sync" else instant.trainers
        return gate.changes == instant.changes or (
            manifest.final and gate.job.version - instant.version <= unfinished
        )
