"""Taking a checkpoint of the whole job. Shard 0 picks the round and writes the manifest."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message

from pserver.checkpoints.calls import Caller, Calls
from pserver.checkpoints.directory import CheckpointDir, FencedError, check_checkpoint_name
from pserver.checkpoints.files import Checkpoint, storage_errors
from pserver.checkpoints.manifest import FORMAT, DamagedError, Manifest
from pserver.checkpoints.participant import Participant
from pserver.discovery.peers import Peer
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import ExhaustedError, PServerError, StateError, UnavailableError
from pserver_proto.model.specs import in_order
from pserver_proto.net.credentials import Credentials

log = logging.getLogger(__name__)

_HOLD_SECONDS, _RELEASE_SECONDS = 5.0, 1.0
_FAILURES_TO_WARN = 2  # in a row; one is usual when a shard restarts
_WRITE_SECONDS = 3600.0  # pings notice a dead shard long before
_CHAIN_CHECKPOINTS = 16  # the most that build on one whole checkpoint, with that one


class _Base(NamedTuple):
    """A checkpoint that the next may build on."""

    checkpoint: Checkpoint
    hold: str
    files: object  # as they were listed after the commit
    length: int  # of its chain

    def is_usable(self) -> bool:
        try:
            return (
                self.length < _CHAIN_CHECKPOINTS and self.checkpoint.require_files() == self.files
            )
        except DamagedError:
            return False


class Checkpointer:
    """`peers` lists all shards by index, or raises PServerError."""

    def __init__(
        self,
        shard: Shard,
        directory: CheckpointDir | None,
        credentials: Credentials,
        peers: Callable[[], list[Peer]],
        *,
        keep: int,
    ) -> None:
        self.participant = Participant(shard, directory)
        self.fenced = False  # a save has shown that this daemon was replaced
        self.saves = self.failures = 0  # on shard 0
        self._shard, self._peers, self._keep = shard, peers, keep
        self._calls = Calls(peers, credentials)
        self._enabled = directory is not None
        self._leads = self._enabled and shard.place.shard == 0
        self._lock = threading.RLock()  # one save at a time; save_first holds it around save
        # Shards report changes since their last snapshot, which a failure or an earlier boot of
        # this shard may have left out of any checkpoint.
        self._last_succeeded = shard.place.shards == 1
        self._failures_in_a_row = 0
        self._was_full = False  # a quota does not show as a lack of free space
        self._base: _Base | None = None

    def exclusive(self) -> threading.RLock:
        """No checkpoint is taken while it is held."""
        return self._lock

    def check_request(self, name: str) -> None:
        check_checkpoint_name(name)
        _ = self.participant.directory

    def save(self, name: str = "", *, final: bool = False, if_changed: bool = False) -> str:
        """Returns the checkpoint's folder, or "" if there was nothing new for `if_changed`."""
        try:
            if self._leads:
                with self._lock:
                    self._shard.require_open()
                    return self._lead(name, final=final, if_changed=if_changed)
            request = pb.SaveRequest(name=name, final=final, if_changed=if_changed)
            return self._persist(partial(self._ask_shard_0, request))
        except UnavailableError as error:  # as a StateError, or the caller would retry in silence
            raise StateError(f"the checkpoint needs every shard, and {error}") from None
        except FencedError as error:
            if self.fenced:  # the caller should ask this daemon's successor
                raise UnavailableError(str(error)) from None
            raise

    def _persist(self, attempt: Callable[[], str]) -> str:
        if self._shard.has_seen_a_resize:
            return self._calls.through_switches(attempt)
        return self._calls.through_takeovers(attempt)

    def _ask_shard_0(self, request: pb.SaveRequest) -> str:
        peers = self._peers()
        request.addresses[:] = [str(peer.address) for peer in peers]
        with self._calls.to({0: peers[0]}) as (call,):
            return str(call("Save", request, _WRITE_SECONDS).name)

    def release_holds(self) -> None:
        """After a takeover: the last primary of shard 0 may have died while it held a round."""
        if self._leads:
            job, shards = self._shard.job.id, self._shard.place.shards
            with suppress(PServerError), self._callers() as callers:
                for index, call in enumerate(callers):
                    request = pb.HoldRequest(
                        hold="-", job=job, index=index, shards=shards, releases=True
                    )
                    with self._lock, suppress(PServerError):
                        call("Hold", request, _RELEASE_SECONDS)

    def save_first(self) -> bool:
        """Save once after initialisation, so that a shard that dies has a model to restore.
        Returns whether there is such a checkpoint."""
        with self._lock:  # a regular save that is under way may be the first
            if self._leads and not self.saves:
                self._save_or_log(if_changed=False)
            return self.saves > 0

    def save_regularly(self, seconds: float, stopped: threading.Event) -> None:
        while self._leads and not stopped.wait(seconds):
            # A restored shard may not know its peers yet, which is no failure until it changes.
            if self._shard.job.initialized and (self._shard.journal.count or self._knows_peers()):
                self._save_or_log(if_changed=True)

    def _knows_peers(self) -> bool:
        with suppress(PServerError):
            return self._shard.place.shards == 1 or bool(self._peers())
        return False

    def save_changes(self) -> None:
        if self._enabled and self._shard.job.initialized:
            self.save(if_changed=True)

    def finish(self) -> bool:
        """Acknowledge no more changes. Whether a checkpoint holds all so far, if it is meant to."""
        self._shard.job.pause()
        return not self._enabled or not self._shard.job.initialized or self.participant.is_saved()

    def _save_or_log(self, *, if_changed: bool) -> None:
        try:
            self.save(if_changed=if_changed)
        except Exception as error:
            if not self._shard.is_closed:
                is_bug = not isinstance(error, PServerError)
                log.error("checkpoint failed, and training goes on: %s", error, exc_info=is_bug)

    def save_last(self) -> bool:
        """Before shutting down. Whether a checkpoint holds all that this shard acknowledged."""
        if not self._enabled:
            return True
        if not self._shard.job.initialized:
            if holds_rows := any(self._shard.tables.row_counts().values()):
                log.error("this shard's rows are lost: checkpoints need finish_init_params first")
            return not holds_rows
        self._shard.job.stop()
        try:
            self.save(final=True)
        except PServerError as error:
            # When all shards stop at once, the first to ask gets the checkpoint for all.
            if not (self.finish() and self.participant.has_whole_pushes()):
                log.error("the last checkpoint failed, so any unsaved work is lost: %s", error)
                return False
        return True

    def _lead(self, name: str, *, final: bool, if_changed: bool) -> str:
        skippable = if_changed and self._last_succeeded
        try:
            write = partial(self._write, name, final=final, skippable=skippable)
            folder = self._persist(write) if self._shard.place.shards > 1 else write()
        except Exception as error:
            self._note_failure(error)
            raise
        self._last_succeeded, self._failures_in_a_row = True, 0
        self._shard.warnings.withdraw("checkpoints")
        return folder

    def _note_failure(self, error: Exception) -> None:
        self._last_succeeded = False
        self.failures += 1
        self._failures_in_a_row += 1
        self.fenced |= isinstance(error, FencedError) and error.index == 0
        self._was_full |= isinstance(error, ExhaustedError)
        if self._failures_in_a_row >= _FAILURES_TO_WARN and not self._shard.job.stopping:
            risk = "checkpoints keep failing, so a restart would lose all work since the last"
            self._shard.warnings.post("checkpoints", f"{risk}: {error}")

    def _write(self, name: str, *, final: bool, skippable: bool) -> str:
        directory, started = self.participant.directory, time.monotonic()
        stands_alone = bool(name) and not directory.folders.has_links
        with storage_errors(f"cannot write a checkpoint in {directory.root}"):
            folder = directory.begin(self._shard.boot_id, name)
            base = (
                self._base if self._base and not stands_alone and self._base.is_usable() else None
            )
            request = pb.SnapshotRequest(
                hold=secrets.token_hex(8), folder=folder, final=final, base=base and base.hold
            )
            checkpoint = None
            try:
                if manifest := self._collect(request, skippable=skippable):
                    checkpoint = directory.commit(folder, manifest, name, base and base.checkpoint)
            finally:
                if not checkpoint:
                    with suppress(OSError):  # the next save does it
                        directory.folders.abandon(folder)
        if not checkpoint:
            return ""
        self.saves += 1
        saved, version = checkpoint.folder.name, checkpoint.manifest.version
        log.info("saved %s, at version %d, in %.2f s", saved, version, time.monotonic() - started)
        try:
            if not stands_alone:
                self._build_on(checkpoint, request.hold, base)
            directory.prune(self._keep)
        except (OSError, DamagedError) as error:
            log.warning("old checkpoints stay until the next is saved: %s", error)
        return saved

    def _build_on(self, checkpoint: Checkpoint, hold: str, base: _Base | None) -> None:
        self._base, manifest = None, checkpoint.manifest
        is_whole = not base or {*manifest.files()}.isdisjoint(base.checkpoint.manifest.files())
        if manifest.format == FORMAT:
            length = base.length + 1 if base and not is_whole else 1
            self._base = _Base(checkpoint, hold, checkpoint.require_files(), length)

    def _collect(self, snapshot: pb.SnapshotRequest, *, skippable: bool) -> Manifest | None:
        """Have every shard write its files, from the same round."""
        hold, job = snapshot.hold, self._shard.job.report().job_id
        with self._callers() as callers, ThreadPoolExecutor(len(callers)) as pool:

            def ask_all(method: str, request: Callable[[int], Message], wait: float) -> list[Any]:
                futures = [pool.submit(c, method, request(i), wait) for i, c in enumerate(callers)]
                return [future.result() for future in futures]

            try:
                asked = partial(pb.HoldRequest, hold=hold, job=job, shards=len(callers))
                holds = ask_all("Hold", lambda index: asked(index=index), _HOLD_SECONDS)
                if skippable and not any(held.changed for held in holds):
                    return None
                self.participant.directory.make_room(self._keep, was_full=self._was_full)
                snapshot.round = max(held.round for held in holds)
                snapshot.acknowledged.update(_highest_rounds(holds))
                snapshot.format = min(held.format or 1 for held in holds)
                if snapshot.format < FORMAT:
                    snapshot.base = ""
                replies = ask_all("Snapshot", lambda _: snapshot, _WRITE_SECONDS)
            finally:
                with suppress(PServerError):
                    ask_all("Leave", lambda _: pb.LeaveRequest(trainer=hold), _HOLD_SECONDS)
        parts = [Manifest.from_json(json.loads(reply.manifest)) for reply in replies]
        return replace(_merge(parts), format=snapshot.format, time=time.time())

    @contextmanager
    def _callers(self) -> Iterator[list[Caller]]:
        """One for each shard. This one needs no network, nor to know its own address."""
        own: dict[str, Callable[[Any], Any]] = {
            "Hold": self.participant.hold,
            "Snapshot": self.participant.snapshot,
            "Leave": lambda request: self._shard.job.leave(request.trainer),
        }
        others = dict([*enumerate(self._peers())][1:]) if self._shard.place.shards > 1 else {}
        with self._calls.to(others) as callers:
            yield [lambda method, request, _: own[method](request), *callers]


def _highest_rounds(holds: list[pb.HoldResponse]) -> dict[str, int]:
    return dict(sorted(pair for held in holds for pair in held.acknowledged.items()))


def _merge(parts: list[Manifest]) -> Manifest:
    return replace(
        parts[0],
        parameters=in_order(spec for part in parts for spec in part.parameters.values()),
        shards=[entry for part in parts for entry in part.shards],
    )
