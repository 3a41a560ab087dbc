"""The client's way to one shard: calls that retry, and a lane."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from google.protobuf.message import Message

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, StateError, UnavailableError
from pserver_proto.etcd.revisions import revision_of, state_id_of
from pserver_proto.lanes.dialling import candidates, dial, is_refusal
from pserver_proto.lanes.ends import Lane, SocketLane
from pserver_proto.model.specs import require_same_job
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.deadline import Deadline, logging_long_wait, persist
from pserver_proto.status_pb2 import StatusRequest
from pserver_proto.wire.waiting import Waiter

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.05
POLL_SECONDS = 1.0  # how long a shard is asked to hold a call that waits for something
_ATTEMPT_SECONDS = 5.0
_SLACK_SECONDS = 1.0  # a poll that ends with the deadline must still get its answer
_QUESTION_SECONDS = 2.0


class ResizedError(Exception):
    """The job has other shards now. No user sees this: the client follows, and repeats its call."""


class Link:
    """`boot_id` is that of the shard's claim in etcd or of its record, if there is one."""

    def __init__(
        self, address: Address, credentials: Credentials, transport: str, boot_id: str = ""
    ) -> None:
        self.channel = Channel(address, credentials, boot_id)
        self.index = -1  # known once the shard has described itself
        self.job: str | None = None  # known once the job is initialised
        self.all_addresses: list[str] = []  # shards learn of each other from clients
        self.lane: Lane | None = None
        self.lane_shard = pb.ShardInfo()  # as it was when the latest lane opened
        self.lane_boot_id = self.lane_state_id = ""
        self.has_backups = False
        self.ticket = b""  # that opened the latest lane; a lane over gRPC has none
        self.waiter = Waiter()
        self.transport_in_use = ""
        self.closed = threading.Event()
        self.check_layout: Callable[[int], None] = lambda _: None
        """Raises ResizedError if the job has a later layout than the one with this number."""
        self._transport = transport
        self._credentials = credentials
        self._lock = threading.Lock()  # for changing the channel or the lane

    def __str__(self) -> str:
        return f"shard {self.index} at {self.address}"

    @property
    def address(self) -> Address:
        return self.channel.address

    def move(self, address: Address, boot_id: str) -> None:
        """Turn to the shard's successor, from any thread, and never back to an earlier claim.

        Every call, stream and lane to the old daemon breaks at once, also if it is frozen or cut
        off, and whoever used one tries again.
        """
        with self._lock:
            if self.closed.is_set() or revision_of(boot_id) < revision_of(self.channel.boot_id):
                return
            old = self.channel
            self.channel = Channel(address, self._credentials, boot_id, old.layout)
            if isinstance(self.lane, SocketLane):
                with suppress(OSError):
                    self.lane.socket.shutdown(socket.SHUT_RDWR)
        old.close()

    def use_layout(self, number: int | None, addresses: list[str]) -> None:
        with self._lock:
            self.all_addresses = addresses  # first, since calls in that layout must have them
            self.channel.use_layout(number)

    @contextmanager
    def noticing_resizes(self) -> Iterator[None]:
        """A resize looks like an outage at first."""
        layout = self.channel.layout
        try:
            yield
        except UnavailableError:
            if layout is not None:
                self.check_layout(layout)
            raise

    def call(self, method: str, request: Message, deadline: Deadline, *, slow: bool = False) -> Any:
        """Retry until the shard answers. One attempt at a `slow` call may take all of the time."""

        def attempt() -> Any:
            timeout = deadline.remaining() if slow else deadline.remaining(_ATTEMPT_SECONDS)
            with self.noticing_resizes(), self.naming_errors():
                return self.channel.call(method, request, timeout + _SLACK_SECONDS)

        with logging_long_wait(log, f"{self} to finish {method}") if slow else nullcontext():
            return persist(attempt, deadline, RETRY_SECONDS)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except PServerError as error:
            if str(self.address) not in str(error):
                error.add_note(f"from the shard at {self.address}")
            raise

    def check_wait(self, deadline: Deadline, otherwise: str) -> None:
        """`deadline.check`. The cause is whom this shard waits for, or `otherwise` what it does."""
        deadline.check(lambda: self._cause_of_wait(otherwise))

    def _cause_of_wait(self, otherwise: str) -> str:
        try:
            missing = self.channel.call("Status", StatusRequest(), _QUESTION_SECONDS).waiting_for
        except PServerError as error:
            return str(error)
        return f"{self} waits for {', '.join(missing)}" if missing else f"{self} {otherwise}"

    def require_same_job(self, info: pb.ShardInfo) -> None:
        if info.index != self.index:
            raise StateError(f"{self.address} was shard {self.index}, but is now {info.index}")
        if self.channel.layout not in (None, info.layout):  # another thread has just followed
            raise ResizedError("the job has been resized")
        if info.shards != (count := len(self.all_addresses) or info.shards):
            raise StateError(f"{self} has restarted with --shards {info.shards}, not {count}")
        if self.job is not None:
            require_same_job(self, info.job if info.initialized else None, self.job)

    def open_lane(self, deadline: Deadline) -> Lane:
        """One attempt. UnavailableError means that another may succeed."""
        timeout = max(deadline.remaining(_ATTEMPT_SECONDS), 0.25)
        failures: list[str] = []
        channel = self.channel
        for transport in candidates(self._transport):
            offer = self._offer(timeout, direct=transport != "grpc")
            try:
                lane = dial(transport, channel, offer, timeout)
            except OSError as error:
                # Only a shard that is still there shows that the transport cannot be had.
                has_worked = (transport, offer.shard.boot) == (
                    self.transport_in_use,
                    self.lane_boot_id,
                )
                if self._offer(timeout, direct=False).shard.boot != offer.shard.boot or (
                    has_worked and not is_refusal(error)
                ):
                    raise UnavailableError(f"the lane to {self} broke ({error})") from None
                failures.append(f"{transport}: {error}")
                continue
            if failures and transport == "grpc" != self.transport_in_use:
                log.warning("no direct lane to %s (%s), so gRPC is used", self, "; ".join(failures))
            with self._lock:
                if channel is not self.channel:
                    lane.close()
                    raise UnavailableError(f"{self} was replaced while its lane was opened")
                self.lane, self.lane_shard, self.lane_boot_id = lane, offer.shard, offer.shard.boot
                self.lane_state_id, self.ticket = state_id_of(offer.shard.boot), offer.ticket
                self.transport_in_use = transport
            log.debug("the lane to %s is over %s", self, transport)
            return lane
        raise StateError(f"{self} cannot be reached by transport {failures[0]}")

    def _offer(self, timeout: float, *, direct: bool) -> pb.LaneOffer:
        asked = pb.OpenLaneRequest(
            direct=direct,
            addresses=self.all_addresses,
            last_ticket=self.ticket,
            rdma=self._transport == "rdma",
        )
        with self.noticing_resizes():
            seconds = min(timeout, _QUESTION_SECONDS)
            offer: pb.LaneOffer = self.channel.call("OpenLane", asked, seconds)
        self.require_same_job(offer.shard)
        return offer

    def close_lane(self) -> None:
        with self._lock:
            lane, self.lane = self.lane, None
        if lane:
            lane.close()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
        self.close_lane()
        self.channel.close()
