"""Following a shard that has backups from one primary to the next, without etcd."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.net.addresses import Address, parse_address
from pserver_proto.net.channels import Channel
from trainer_client.transport.link import RETRY_SECONDS, Link

log = logging.getLogger(__name__)

_WAIT_SECONDS = 1.0  # for which the backups hold a call, all in all
_ANSWER_SECONDS = 0.3  # a daemon that takes longer may be frozen, and is passed over this time


def follow_copies(link: Link, copies: pb.Copies, listed: Iterable[Address]) -> None:
    """`copies` is what the link's daemon has said. The user's `listed` addresses are kept, whatever
    the daemons call themselves."""
    link.move(link.address if copies.is_primary else parse_address(copies.primary), copies.boot)
    watch = _Watch(link, copies, listed)
    threading.Thread(target=watch.run, name=f"pserver-copies-{link.index}", daemon=True).start()


class _Watch:
    """Asks each of the shard's daemons in turn. A backup answers once it has taken over."""

    def __init__(self, link: Link, copies: pb.Copies, listed: Iterable[Address]) -> None:
        self._link, self._closed, self._cluster = link, link.closed, copies.cluster
        self._listed, self._named = list(listed), _addresses(copies)
        self._channels: dict[Address, Channel] = {}

    def run(self) -> None:
        while not self._closed.is_set():
            addresses = [*dict.fromkeys([*self._listed, *self._named])]
            for address in self._channels.keys() - {*addresses}:
                self._channels.pop(address).close()
            has_waited = False
            for address in addresses:
                is_backup = address != self._link.address
                seconds = _WAIT_SECONDS / (len(addresses) - 1) if is_backup and addresses[1:] else 0
                with suppress(PServerError):
                    has_waited |= self._ask(address, seconds) and is_backup
            if not has_waited:
                self._closed.wait(2 * RETRY_SECONDS)
        for channel in self._channels.values():
            channel.close()

    def _ask(self, address: Address, seconds: float) -> bool:
        """Returns whether the daemon holds a copy of the shard."""
        link = self._link
        if address not in self._channels:
            self._channels[address] = Channel(address, link.channel.credentials)
        known = revision_of(link.channel.boot_id)
        request = pb.LocateRequest(revision=known, wait_seconds=seconds)
        copies = self._channels[address].call("Locate", request, seconds + _ANSWER_SECONDS)
        if not copies.boot or (copies.index, copies.cluster) != (link.index, self._cluster):
            return False
        if revision_of(copies.boot) > known:
            primary = address if copies.is_primary else parse_address(copies.primary)
            log.info("shard %d has moved to %s", link.index, primary)
            link.move(primary, copies.boot)
        elif copies.is_primary and link.address not in self._listed and address in self._listed:
            link.move(address, copies.boot)  # what the primary calls itself may be out of reach
        if revision_of(copies.boot) >= known:  # one that was ousted may come back as a backup
            self._named = [*dict.fromkeys([*_addresses(copies), *self._named])][
                : 2 + len(copies.backups)
            ]
        return True


def _addresses(copies: pb.Copies) -> list[Address]:
    return [*map(parse_address, (copies.primary, *copies.backups))]
