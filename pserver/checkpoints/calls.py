"""Shard 0's calls to other shards, whose backups may take over meanwhile."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

from pserver.checkpoints.directory import FencedError
from pserver.discovery.peers import Peer
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.status_pb2 import StatusRequest

SWITCH_SECONDS = 300.0  # for the slowest shard to switch to a new layout
_TAKEOVER_SECONDS = _STATUS_SECONDS = 5.0
_POLL_SECONDS = 0.1

Caller = Callable[[str, Any, float], Any]
T = TypeVar("T")


class Calls:
    def __init__(self, peers: Callable[[], list[Peer]], credentials: Credentials) -> None:
        self._peers, self._credentials = peers, credentials

    @contextmanager
    def to(self, peers: Mapping[int, Peer]) -> Iterator[list[Caller]]:
        """A call to a frozen primary ends when its backup takes over."""
        with ExitStack() as stack:
            channels = {
                index: stack.enter_context(closing(Channel(address, self._credentials, boot_id)))
                for index, (address, boot_id, *_) in peers.items()
            }
            if any(peer.is_replaceable for peer in peers.values()):
                stack.callback((ended := threading.Event()).set)
                threading.Thread(target=self._watch, args=(channels, ended), daemon=True).start()
            yield [channel.call for channel in channels.values()]

    def _watch(self, channels: dict[int, Channel], ended: threading.Event) -> None:
        while not ended.wait(2 * _POLL_SECONDS):
            with suppress(PServerError):
                for index, peer in enumerate(self._peers()):
                    if index in channels and peer.boot_id != channels[index].boot_id:
                        channels.pop(index).close()

    def through_switches(self, attempt: Callable[[], T]) -> T:
        """`through_takeovers`, and also while shards end a resize, each at its own pace."""
        end, may_pass = time.monotonic() + SWITCH_SECONDS, True
        while True:
            try:
                return self.through_takeovers(attempt)
            except UnavailableError:
                had_cause, may_pass = may_pass, self._is_any_resizing()
                if not (had_cause or may_pass) or time.monotonic() > end:
                    raise
            time.sleep(_POLL_SECONDS)

    def _is_any_resizing(self) -> bool:
        with self.to(dict(enumerate(self._peers()))) as callers:
            for call in callers:
                with suppress(PServerError):
                    if call("Status", StatusRequest(), _STATUS_SECONDS).resizing:
                        return True
        return False

    def through_takeovers(self, attempt: Callable[[], T]) -> T:
        """Repeat an attempt that misses a shard, for as long as a takeover may take."""
        before, end = self._peers(), math.inf
        while True:
            try:
                return attempt()
            except (UnavailableError, FencedError) as error:
                if isinstance(error, FencedError) and error.index == 0:  # the caller itself
                    raise
                if (peers := self._peers()) != before or end == math.inf:
                    end = time.monotonic() + _TAKEOVER_SECONDS
                if time.monotonic() > end or not any(p.is_replaceable for p in [*before, *peers]):
                    raise
                before = peers
            time.sleep(_POLL_SECONDS)
