"""How a serving daemon holds its shard: by its flags, by a claim in etcd, or as a Primary."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from pserver.discovery.peers import Peer
from pserver.resizing.resizer import Daemons
from pserver.shard.shard import Shard
from pserver_proto.errors import StateError
from pserver_proto.net.addresses import Address
from pserver_proto.net.credentials import Credentials

if TYPE_CHECKING:
    from pserver.discovery.registration import Registration


class Role(Daemons, Protocol):
    @property
    def is_replaced(self) -> bool: ...

    def others(self) -> list[Address]:
        """The job's other daemons, as far as they are known."""

    def hand_over(self) -> bool:
        """Before stopping. Returns whether another daemon now serves the shard."""

    def withdraw(self) -> None:
        """Before giving up a shard whose state must not go on."""

    def switch(self, make: Callable[[], Shard]) -> Shard:
        """Hold the shard's successor in a resize, and return it."""


class Fixed:
    """Its index is a flag, and clients tell it of the other shards."""

    def __init__(self, shard: Shard, credentials: Credentials) -> None:
        self._shard, self._credentials = shard, credentials

    @property
    def is_replaced(self) -> bool:
        return False

    def _addresses(self) -> list[Address]:
        return self._shard.peers.best(self._shard.job.report().job_id, self._credentials)

    def peers(self, count: int = 0) -> list[Peer]:
        if addresses := self._addresses():
            return [*map(Peer, addresses)]
        raise StateError("no client has told this shard the other shards' addresses yet")

    def others(self) -> list[Address]:
        return [a for index, a in enumerate(self._addresses()) if index != self._shard.place.shard]

    def count_spares(self) -> int | None:
        return None

    def hand_over(self) -> bool:
        return False

    def withdraw(self) -> None:
        pass

    def switch(self, make: Callable[[], Shard]) -> Shard:
        self._shard = make()
        return self._shard

    def protection(self) -> None:
        return None


class Claimed(Fixed):
    def __init__(
        self, shard: Shard, credentials: Credentials, registration: "Registration"
    ) -> None:
        super().__init__(shard, credentials)
        self._registration = registration

    @property
    def is_replaced(self) -> bool:
        return self._registration.successor is not None

    def peers(self, count: int = 0) -> list[Peer]:
        from pserver_proto.etcd.directory import all_claims

        claims = all_claims(self._registration.claims, count or self._shard.place.shards)
        return [Peer(claim.address, claim.boot_id) for claim in claims]

    def count_spares(self) -> int:
        return len(self._registration.spares)

    def others(self) -> list[Address]:
        own, shards = self._shard.place
        claims = self._registration.claims.items()
        addresses = [claim.address for index, claim in claims if own != index < shards]
        return [*self._registration.spares, *addresses]
