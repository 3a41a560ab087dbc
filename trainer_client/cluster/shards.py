"""The shards of one job, found and checked against each other."""

import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from pserver_optimizers import Optimizer
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError, StateError
from pserver_proto.lanes.payload import Call
from pserver_proto.net.addresses import (
    Address,
    is_etcd_url,
    parse_address,
    parse_addresses,
    parse_etcd_url,
)
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.deadline import Deadline
from pserver_proto.release import RULE_CAPABILITIES, require_capability
from pserver_proto.resize_pb2 import Layout, LayoutRequest
from pserver_proto.status_pb2 import Release
from trainer_client.cluster.copies import follow_copies
from trainer_client.cluster.identities import identify, one_link_each
from trainer_client.cluster.losses import Losses
from trainer_client.plans import Catalog
from trainer_client.transport.background import BackgroundExchange
from trainer_client.transport.exchange import ShardExchange, exchange
from trainer_client.transport.link import POLL_SECONDS, RETRY_SECONDS, Link, ResizedError

if TYPE_CHECKING:
    from trainer_client.cluster.discovery import Discovery

T = TypeVar("T")

_TRIES = 3
_LAYOUT_SECONDS = 0.5


class Shards:
    """`links` is in the order of the shards' own indices, whatever the order of the addresses."""

    def __init__(
        self, address: str | Iterable[str], credentials: Credentials, transport: str, timeout: float
    ) -> None:
        self.client_id = secrets.token_hex(8)  # however often it joins, a client counts once
        self.closed = threading.Event()
        self.lock = threading.RLock()  # held while lanes are used, and while the links change
        self.on_resize: Callable[[Sequence[str]], None] = lambda _: None
        """Gets each shard's boot id at the commit, once `links` are the new ones."""
        self.losses = Losses()
        self._timeout = timeout
        self._catalog: Catalog | None = None
        self._releases: list[Release] = []  # by shard, as last described
        self.credentials, self._transport = credentials, transport
        self.links: list[Link] = []
        self._cluster = ""
        self._newest = Layout()  # that shard 0 has told of
        self.background: BackgroundExchange | None = None
        self.discovery: Discovery | None = None
        if is_etcd_url(address):
            from trainer_client.cluster import discovery  # HTTP and TLS modules are slow to import

            self.discovery = discovery.Discovery(parse_etcd_url(str(address)))
        else:
            self.links = [Link(each, credentials, transport) for each in parse_addresses(address)]

    def deadline(self) -> Deadline:
        return Deadline(self._timeout, self.closed)

    @property
    def addresses(self) -> list[str]:
        return [str(link.address) for link in self.links]

    def connect(self) -> None:
        deadline = self.deadline()
        if self.discovery:
            for address, boot_id in self.discovery.wait_for_claims(deadline):
                self.links.append(Link(address, self.credentials, self._transport, boot_id))
            self.discovery.follow(lambda: self.links, self.closed)
        listed = self.links
        identities = identify(listed, deadline)
        self.links = one_link_each(identities)
        for link in self.links:
            own = [each.address for each, info in identities.items() if info.index == link.index]
            self._follow_copies(link, identities[link].copies, own)
        for link in {*listed} - {*self.links}:
            link.close()
        first = identities[self.links[0]]
        self._cluster = first.cluster
        if first.layout:
            self._newest = self.links[0].call("GetLayout", LayoutRequest(), deadline)
            self._use_links_of(self._newest)
        else:
            is_resizable = any(info.HasField("layout") for info in identities.values())
            self._use_links(self.links, 0 if is_resizable else None)
        self.through_resizes(lambda: self.describe(deadline))

    def _follow_copies(self, link: Link, copies: pb.Copies, listed: Sequence[Address]) -> None:
        link.has_backups = bool(copies.boot)
        if link.has_backups and not self.discovery:
            follow_copies(link, copies, listed)

    def _use_links(self, links: list[Link], layout: int | None) -> None:
        addresses = [str(link.address) for link in links]
        for link in links:
            link.check_layout = self._check_layout
            link.use_layout(layout, addresses)
        self.links = links

    # Resizes

    @property
    def layout(self) -> int | None:
        """Its number, if the job can be resized."""
        return self.links[0].channel.layout

    def layout_after(self, number: int) -> Layout | None:
        """The job's, if shard 0 answers that it has a later one than this."""
        with suppress(PServerError):
            request = LayoutRequest(newer_than=number)
            told = self.links[0].channel.call("GetLayout", request, _LAYOUT_SECONDS)
            if told.shards and told.number >= self._newest.number:
                self._newest = told
        return self._newest if self._newest.number > number else None

    def _check_layout(self, number: int) -> None:
        if layout := self.layout_after(number):
            raise ResizedError(f"the job has been resized to {len(layout.shards)} shards")

    def through_resizes(self, action: Callable[[], T]) -> T:
        """Repeat an action in each later layout that it meets. Call it with no half-done work that
        rests on the present one."""
        while True:
            try:
                return action()
            except ResizedError:
                self.follow_layout()

    def follow_layout(self) -> None:
        """Turn to the newest layout that shard 0 has told of. A thread that has the lock may do
        that first, and then keep the lock until the caller has sent a heartbeat."""
        while self._newest.number > (self.layout or 0) and not self.closed.is_set():
            if self.lock.acquire(timeout=RETRY_SECONDS):
                try:
                    self._turn_to(self._newest)
                finally:
                    self.lock.release()

    def _turn_to(self, layout: Layout) -> None:
        known, old = self.layout or 0, self.links
        if layout.number > known and not self.closed.is_set():
            self.free_lanes("the job was resized")
            old[0].close_lane()
            self._use_links_of(layout)
            first_boots = [shard.first_boot for shard in layout.shards]
            self.losses.meet_new_shards(first_boots, is_next=layout.number == known + 1)
            self._catalog = None
            self.on_resize(first_boots)
            for link in old[1:]:
                link.close()

    def _use_links_of(self, layout: Layout) -> None:
        """Shard 0 keeps its link."""
        links = [first := self.links[0]]
        for index, shard in enumerate(layout.shards[1:], 1):
            link = Link(parse_address(shard.address), self.credentials, self._transport, shard.boot)
            link.index, link.job = index, first.job
            copies = pb.Copies(cluster=self._cluster, primary=shard.address, backups=shard.backups)
            copies.boot = shard.boot if first.has_backups else ""
            self._follow_copies(link, copies, [])
            links.append(link)
        self._use_links(links, layout.number)

    # Asking all shards

    def describe(self, deadline: Deadline, *, list_parameters: bool = False) -> list[pb.ShardInfo]:
        """Ask every shard, and check that they hold one job."""
        # Shard 0 is asked first and finishes last, so if it is initialised, the others must be.
        request = pb.DescribeRequest(list_parameters=list_parameters)
        links = self.links
        infos = [link.call("Describe", request, deadline) for link in links]
        self._releases, first = [info.release for info in infos], infos[0]
        for link, info in zip(links, infos, strict=True):
            if first.initialized and first.job and link.job is None:
                link.job = first.job
            link.require_same_job(info)
            self.losses.meet(info)
            is_settled = info.initialized and not info.provisional
            if is_settled and info.job not in (first.job, "") and not first.initialized:
                raise StateError(
                    f"{link} holds a model, but {self.links[0]} holds none: it has restarted "
                    "with no checkpoint to restore, or belongs to another job"
                )
        return infos

    def have(self, capability: str) -> bool:
        return all(capability in release.capabilities for release in self._releases)

    def require(self, capability: str, feature: str) -> None:
        """Raise unless every shard has this capability. If they do, it costs no round trip."""
        if not self.have(capability):
            for link, info in zip(self.links, self.describe(self.deadline()), strict=True):
                require_capability(info.release, capability, shard=link, feature=feature)

    def require_rule(self, rule: Optimizer | None) -> None:
        if (name := type(rule).__name__) in RULE_CAPABILITIES:
            self.require(RULE_CAPABILITIES[name], name)

    def catalog(self, *, wait: bool) -> Catalog:
        """What the job holds. Before initialisation ends, either wait or fail."""
        if catalog := self._catalog:
            return catalog
        if wait:
            self.wait_for_version(None)
        with self.lock:
            if self._catalog is None:
                infos = self.describe(self.deadline(), list_parameters=True)
                if not all(info.initialized for info in infos):
                    raise StateError("pserver not fully initialized")
                for link, info in zip(self.links, infos, strict=True):
                    link.job = infos[0].job
                    link.require_same_job(info)
                self._catalog = Catalog(infos, self.addresses)
            return self._catalog

    def is_current(self, catalog: Catalog) -> bool:
        return catalog is self._catalog

    def wait_for_version(self, newer_than: int | None) -> None:
        """Wait until every shard is initialised and, if given, past that version."""
        deadline = self.deadline()
        for link in self.links:
            while True:
                wait = deadline.remaining(POLL_SECONDS)
                request = pb.DescribeRequest(wait_seconds=wait, newer_than=newer_than)
                info = link.call("Describe", request, deadline)
                if info.initialized and (newer_than is None or info.version > newer_than):
                    break
                self.describe(deadline)
                link.check_wait(deadline, f"is still at version {info.version}")

    def run_as_reader(self, calls: Sequence[list[Call]]) -> int:
        """Run one list of calls on each shard, waiting for no round. Returns the version."""
        pairs = zip(self.links, calls, strict=True)
        parts = [ShardExchange(link, own) for link, own in pairs if own]
        return self.run(parts or [ShardExchange(self.links[0], [])])

    def count_trainers(self) -> int:
        """How many the job has just now, by shard 0."""
        self.run([part := ShardExchange(self.links[0], [])])
        assert part.reply is not None
        return part.reply.trainers

    def run(self, parts: Sequence[ShardExchange]) -> int:
        self.free_lanes("the client made another call between backward and step")
        version = exchange(parts, self.deadline())
        self.report_losses(parts)
        return version

    def free_lanes(self, reason: str) -> None:
        """Cancel the background exchange, if there is one."""
        if self.background:
            self.background.cancel(reason)
            self.background = None

    def report_losses(self, parts: Sequence[ShardExchange]) -> None:
        for part in parts:
            assert part.reply is not None
            self.losses.check_reply(part.link, part.reply)

    def report_restarts(self) -> None:
        """It uses no lane, so it need not wait for a step in another thread."""
        for link, info in zip(self.links, self.describe(self.deadline()), strict=True):
            self.losses.check_boot(link, info.boot)

    def report_warnings(self) -> None:
        """Get a reply on every lane, which brings what its shard warns of."""
        self.run([ShardExchange(link, []) for link in self.links])

    def _state_ids(self) -> list[str]:
        self.report_warnings()
        return [link.lane_state_id for link in self.links]

    def between_restarts(self, action: Callable[[], T], what: str) -> T:
        """Repeat an action of many calls until no shard has restarted during it."""
        after = self._state_ids()
        for _ in range(_TRIES):
            result = action()
            before, after = after, self._state_ids()
            if before == after:
                return result
        raise StateError(f"shards restarted during each of {_TRIES} tries, so {what} is incomplete")

    def close(self) -> None:
        self.closed.set()
        for link in self.links:
            link.close()
