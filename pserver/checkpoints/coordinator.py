"""Taking a checkpoint of the whole job. Shard 0 picks the round and writes the manifest."""

import json
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.message import Message

from pserver import attendance
from pserver.checkpoints.manifest import Manifest
from pserver.checkpoints.participant import Participant, disk_errors
from pserver.checkpoints.store import Store, check_checkpoint_name
from pserver.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto.addresses import Address
from pserver_proto.channels import Channel, Credentials
from pserver_proto.errors import PServerError, StateError, UnavailableError
from pserver_proto.specs import in_order

log = logging.getLogger(__name__)

_HOLD_SECONDS = 5.0
_WRITE_SECONDS = 3600.0  # pings notice a dead shard long before

Caller = Callable[[str, Message, float], Any]


class Checkpointer:
    def __init__(
        self, shard: Shard, store: Store | None, credentials: Credentials, *, keep: int
    ) -> None:
        self.participant = Participant(shard, store)
        self.last_saved: tuple[str, float] | None = None  # folder and wall time, on shard 0
        self._shard, self._credentials, self._keep = shard, credentials, keep
        self._enabled = store is not None
        self._leads = self._enabled and shard.place.shard == 0
        self._lock = threading.Lock()  # one save at a time
        self._last_failed = False

    def check_request(self, name: str) -> None:
        check_checkpoint_name(name)
        _ = self.participant.store

    def save(self, name: str = "", *, final: bool = False, if_changed: bool = False) -> str:
        """Returns the checkpoint's folder, or "" if there was nothing new for `if_changed`."""
        try:
            if self._leads:
                with self._lock:
                    return self._lead(name, final=final, if_changed=if_changed)
            addresses = self._addresses()
            request = pb.SaveRequest(name=name, addresses=map(str, addresses), final=final)
            with closing(Channel(addresses[0], self._credentials)) as channel:
                return str(channel.call("Save", request, _WRITE_SECONDS).name)
        except UnavailableError as error:  # the caller's retries would hide which shard it is
            raise StateError(f"the checkpoint needs every shard, and {error}") from None

    def save_first(self) -> None:
        """So that a shard that dies from now on has something to come back with."""
        if self._leads and self.last_saved is None:
            self._save_or_log(if_changed=False)

    def save_regularly(self, seconds: float, stopped: threading.Event) -> None:
        while self._leads and not stopped.wait(seconds):
            if self._shard.initialized and (self._shard.peers or self._shard.place.shards == 1):
                self._save_or_log(if_changed=True)

    def _save_or_log(self, *, if_changed: bool) -> None:
        try:
            self.save(if_changed=if_changed)
        except PServerError as error:
            log.error("checkpoint failed, and training goes on: %s", error)

    def save_last(self) -> bool:
        """Before shutting down. Whether a checkpoint holds all that this shard acknowledged."""
        if not self._enabled or not self._shard.initialized:
            return True
        self.participant.stopping = True
        try:
            self.save(final=True)
        except PServerError as error:
            # When all shards stop at once, the first to ask gets the checkpoint for all.
            if not self.participant.is_saved():
                log.error("the last checkpoint failed, and the previous one stands: %s", error)
                return False
        return True

    def _addresses(self) -> list[Address]:
        if not self._shard.peers:
            raise StateError("no client has told this shard the other shards' addresses yet")
        return self._shard.peers

    def _lead(self, name: str, *, final: bool, if_changed: bool) -> str:
        store, started = self.participant.store, time.monotonic()
        skippable, self._last_failed = if_changed and not self._last_failed, True
        with disk_errors(f"cannot write a checkpoint in {store.root}"):
            partial_folder = store.begin()
            try:
                manifest = self._collect(partial_folder.name, final=final, skippable=skippable)
                folder = store.commit(partial_folder, manifest, name).name if manifest else ""
            finally:
                shutil.rmtree(partial_folder, ignore_errors=True)
            self._last_failed = False
            if manifest:
                self.last_saved = folder, time.time()
                seconds = time.monotonic() - started
                log.info("saved %s, at version %d, in %.2f s", folder, manifest.version, seconds)
                store.prune(self._keep)
        return folder

    def _collect(self, folder: str, *, final: bool, skippable: bool) -> Manifest | None:
        """Have every shard write its file, from the same round."""
        hold, job = secrets.token_hex(8), self._shard.job_id
        with self._callers() as callers, ThreadPoolExecutor(len(callers)) as pool:

            def ask_all(
                method: str, request: Callable[[int], Message], timeout: float
            ) -> list[Any]:
                futures = [
                    pool.submit(call, method, request(index), timeout)
                    for index, call in enumerate(callers)
                ]
                return [future.result() for future in futures]

            try:
                holds = ask_all(
                    "Hold", lambda i: pb.HoldRequest(hold=hold, job=job, index=i), _HOLD_SECONDS
                )
                if skippable and not any(held.changed for held in holds):
                    return None
                snapshot = pb.SnapshotRequest(
                    hold=hold, round=max(held.round for held in holds), folder=folder, final=final
                )
                replies = ask_all("Snapshot", lambda _: snapshot, _WRITE_SECONDS)
            finally:
                with suppress(PServerError):
                    ask_all("Leave", lambda _: pb.LeaveRequest(trainer=hold), _HOLD_SECONDS)
        return _merge([Manifest.from_json(json.loads(reply.manifest)) for reply in replies])

    @contextmanager
    def _callers(self) -> Iterator[list[Caller]]:
        """One for each shard. This one needs no network, nor to know its own address."""
        own: dict[str, Callable[[Any], Any]] = {
            "Hold": self.participant.hold,
            "Snapshot": self.participant.snapshot,
            "Leave": partial(attendance.leave, self._shard),
        }
        callers: list[Caller] = [lambda method, request, _: own[method](request)]
        with ExitStack() as stack:
            for address in self._addresses()[1:] if self._shard.place.shards > 1 else ():
                channel = stack.enter_context(closing(Channel(address, self._credentials)))
                callers.append(channel.call)
            yield callers


def _merge(parts: list[Manifest]) -> Manifest:
    return replace(
        parts[0],
        parameters=in_order(spec for part in parts for spec in part.parameters.values()),
        shards=[entry for part in parts for entry in part.shards],
    )
