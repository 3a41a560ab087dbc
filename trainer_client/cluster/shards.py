"""The shards of one job, found and checked against each other."""

import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from pserver_optimizers import Optimizer
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import StateError
from pserver_proto.lanes.payload import Call
from pserver_proto.net.addresses import is_etcd_url, parse_addresses, parse_etcd_url
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.deadline import Deadline
from pserver_proto.release import RULE_CAPABILITIES, require_capability
from pserver_proto.status_pb2 import Release
from trainer_client.cluster.copies import follow_copies
from trainer_client.cluster.identities import identify, one_link_each
from trainer_client.cluster.losses import Losses
from trainer_client.plans import Catalog
from trainer_client.transport.background import BackgroundExchange
from trainer_client.transport.exchange import ShardExchange, exchange
from trainer_client.transport.link import POLL_SECONDS, Link

if TYPE_CHECKING:
    from trainer_client.cluster.discovery import Discovery

T = TypeVar("T")

_TRIES = 3


class Shards:
    """`links` is in the order of the shards' own indices, whatever the order of the addresses."""

    def __init__(
        self, address: str | Iterable[str], credentials: Credentials, transport: str, timeout: float
    ) -> None:
        self.client_id = secrets.token_hex(8)  # however often it joins, a client counts once
        self.closed = threading.Event()
        self.losses = Losses()
        self._timeout = timeout
        self._catalog: Catalog | None = None
        self._releases: list[Release] = []  # by shard, as last described
        self.credentials, self._transport = credentials, transport
        self.links: list[Link] = []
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
            self.discovery.follow(self.links, self.closed)
        listed = self.links
        identities = identify(listed, deadline)
        self.links = one_link_each(identities)
        for link in self.links:
            if (copies := identities[link].copies).boot:
                link.has_backups = True
                if not self.discovery:
                    follow_copies(
                        link,
                        copies,
                        [
                            own.address
                            for own, info in identities.items()
                            if info.index == link.index
                        ],
                        self.closed,
                    )
        for link in {*listed} - {*self.links}:
            link.close()
        self.describe(deadline)
        for link in self.links:
            link.all_addresses = self.addresses

    def describe(self, deadline: Deadline, *, list_parameters: bool = False) -> list[pb.ShardInfo]:
        """Ask every shard, and check that they hold one job."""
        # Shard 0 is asked first and finishes last, so if it is initialised, the others must be.
        request = pb.DescribeRequest(list_parameters=list_parameters)
        infos = [link.call("Describe", request, deadline) for link in self.links]
        self._releases, first = [info.release for info in infos], infos[0]
        for link, info in zip(self.links, infos, strict=True):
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
        if self._catalog is None:
            if wait:
                self.wait_for_version(None)
            infos = self.describe(self.deadline(), list_parameters=True)
            if not all(info.initialized for info in infos):
                raise StateError("pserver not fully initialized")
            for link, info in zip(self.links, infos, strict=True):
                link.job = infos[0].job
                link.require_same_job(info)
            self._catalog = Catalog(infos, self.addresses)
        return self._catalog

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
        for link in self.links:
            link.close()
