"""Shard 0's part around a resize: taking the request, and what follows the switch."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Protocol

from pserver.checkpoints.calls import SWITCH_SECONDS
from pserver.checkpoints.coordinator import Checkpointer
from pserver.discovery.layouts import Layouts
from pserver.discovery.peers import Peer
from pserver.flags import Settings
from pserver.resizing.coordinator import Coordinator
from pserver.resizing.participant import Participant
from pserver.shard.shard import Shard
from pserver_proto import resize_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, PServerError, StateError, UnavailableError
from pserver_proto.limits import MAX_SHARDS
from pserver_proto.net.addresses import parse_addresses
from pserver_proto.net.channels import Channel
from pserver_proto.service_pb2 import DescribeRequest, LeaveRequest
from pserver_proto.status_pb2 import Protection

log = logging.getLogger(__name__)

_CALL_SECONDS = 2.0
_POLL_SECONDS = 0.05


class Daemons(Protocol):
    """What a shard knows of its job's other daemons."""

    def peers(self, count: int = 0) -> list[Peer]:
        """All shards by index, or so many. Raises PServerError if one is unknown."""

    def count_spares(self) -> int | None:
        """None if nothing lists them."""

    def protection(self) -> Protection | None: ...


class Resizer:
    def __init__(
        self,
        shard: Shard,
        layouts: Layouts,
        participant: Participant,
        checkpointer: Checkpointer,
        daemons: Daemons,
        settings: Settings,
    ) -> None:
        self.running = ""  # the id of the resize that it leads
        self._shard, self._layouts, self._participant = shard, layouts, participant
        self._checkpointer, self._daemons, self._settings = checkpointer, daemons, settings
        self._finished: pb.ResizeResponse | None = None
        self._leading, self._finishing = threading.Lock(), threading.Lock()

    def resize(self, request: pb.ResizeRequest, is_wanted: Callable[[], bool]) -> pb.ResizeResponse:
        """After a commit it raises UnavailableError, and the next shard 0 answers the repeat."""
        shard, before, after = self._shard, self._shard.place.shards, request.shards
        if not 1 <= after <= MAX_SHARDS:
            raise InvalidArgumentError(f"a job has from 1 to {MAX_SHARDS} shards, not {after}")
        if shard.place.shard != 0:
            raise StateError("only shard 0 leads a resize")
        if not shard.job.initialized:
            raise StateError("a job can be resized only once a trainer has initialised it")
        if after == before and not (shard.is_resizing or self.running):
            return self.finish()
        with ExitStack() as stack:
            if not self._leading.acquire(blocking=False):
                raise StateError("another resize is under way; ask again once it has ended")
            stack.callback(self._leading.release)
            if shard.is_resizing:
                raise UnavailableError("the last resize is about to end")
            try:
                stop_saving = partial(stack.enter_context, self._checkpointer.exclusive())
                self._lead(after, request.addresses, is_wanted, stop_saving)
            except PServerError as error:
                log.error("the resize to %d shards has failed: %s", after, error)
                kind = StateError if isinstance(error, UnavailableError) else type(error)
                raise kind(f"the job stays at {before} shards: {error}") from None
            while not shard.is_closed:
                time.sleep(_POLL_SECONDS)
        raise UnavailableError("the shards are switching to their new layout")

    def _lead(
        self,
        shards: int,
        addresses: Sequence[str],
        is_wanted: Callable[[], bool],
        stop_saving: Callable[[], object],
    ) -> None:
        count, listed = (
            max(shards, self._shard.place.shards),
            addresses and parse_addresses(addresses),
        )
        if listed and len(listed) != count:
            raise InvalidArgumentError(f"{len(listed)} addresses were sent for {count} shards")
        layout = self._layouts.abort(self._layouts.read().pending)
        self._require_spares(shards - layout.shards)

        def peers() -> list[Peer]:
            return [*map(Peer, listed)] if listed else self._daemons.peers(count)

        def check() -> None:
            if not is_wanted():
                raise StateError("the resize was cancelled")

        credentials = self._settings.credentials
        coordinator = Coordinator(
            self._layouts, self._participant, credentials, peers, check, stop_saving
        )
        log.info("resizing from %d to %d shards", layout.shards, shards)
        self.running = coordinator.id
        try:
            coordinator.run(layout, shards)
        except PServerError:
            if self._outcome(coordinator.id) != coordinator.id:  # a commit's reply may be lost
                raise
        finally:
            self.running = ""

    def _outcome(self, resize: str) -> str:
        """The id of the latest resize to commit, once this one cannot."""
        while (move := self._participant.move) and move.ending and not self._shard.is_closed:
            with suppress(UnavailableError):
                return self._layouts.abort(resize).committed
            time.sleep(_POLL_SECONDS)
        with suppress(UnavailableError):
            return self._layouts.abort(resize).committed
        return ""

    def _require_spares(self, new_shards: int) -> None:
        needed, spares = new_shards * (1 + self._settings.backups), self._daemons.count_spares()
        if spares is not None and spares < needed:
            raise StateError(
                f"it has too few spares: {spares}, where the new shards need {needed}. Start "
                f"{needed - spares} more with the same flags"
            )

    def layout(self, newer_than: int) -> pb.Layout:
        """The latest that has committed, also before the switch."""
        layout = self._layouts.latest
        if not layout or layout.number <= newer_than:
            return pb.Layout(number=newer_than)
        is_named = self._settings.etcd or self._settings.backups
        shards = [
            pb.Layout.Shard(address=address, first_boot=boot) for address, boot in layout.peers
        ]
        if is_named:
            shards += [pb.Layout.Shard()] * (layout.shards - len(shards))  # ps_desired was edited
            shards = [
                pb.Layout.Shard(
                    address=str(peer.address),
                    boot=peer.boot_id,
                    backups=map(str, peer.backups),
                    first_boot=first.first_boot,
                )
                for peer, first in zip(self._daemons.peers(layout.shards), shards, strict=False)
            ]
        return pb.Layout(number=layout.number, shards=shards)

    # After the switch

    def finish(self) -> pb.ResizeResponse:
        """Wait until all shards serve this layout, and then save a checkpoint, once."""
        with self._finishing:
            if self._finished is None:
                self._await_shards()
                try:
                    saved = self._checkpointer.save() if self._settings.checkpoint_dir else ""
                    self._finished = pb.ResizeResponse(checkpoint=saved)
                except PServerError as error:
                    log.error("the checkpoint after the resize has failed: %s", error)
                    return pb.ResizeResponse(checkpoint_error=str(error))
            return self._finished

    def _await_shards(self) -> None:
        end, shard = time.monotonic() + SWITCH_SECONDS, self._shard
        for index in range(1, shard.place.shards):
            while (cause := self._why_not_serving(index)) is not None:
                shard.require_open()
                if time.monotonic() > end or shard.job.stopping:
                    raise StateError(f"the job now has {shard.place.shards} shards, but {cause}")
                time.sleep(_POLL_SECONDS)

    def _why_not_serving(self, index: int) -> str | None:
        try:
            with closing(self._channel(index)) as channel:
                info = channel.call("Describe", DescribeRequest(), _CALL_SECONDS)
        except PServerError as error:
            return str(error)
        if not info.initialized:
            raise StateError(f"shard {index} has restarted, and had no checkpoint to restore")
        return None if info.layout == self._shard.layout else f"shard {index} has not switched"

    def _channel(self, index: int) -> Channel:
        peer = self._daemons.peers()[index]
        return Channel(peer.address, self._settings.credentials, peer.boot_id)

    def pass_on_departures(self, trainers: Collection[str], new_shards: range) -> None:
        """New shards expect these for a lease. One that leaves before it has heard of the resize
        tells only the earlier shards."""
        end, job = time.monotonic() + self._shard.job.lease, self._shard.job
        untold = {(trainer, index) for trainer in trainers for index in new_shards}
        while untold and time.monotonic() < end and not self._shard.is_closed:
            present = {member.id for member in job.report().trainers}
            for trainer, index in [pair for pair in untold if pair[0] not in present]:
                with suppress(PServerError), closing(self._channel(index)) as channel:
                    channel.call("Leave", LeaveRequest(trainer=trainer), _CALL_SECONDS)
                    untold.remove((trainer, index))
            time.sleep(2 * _POLL_SECONDS)
