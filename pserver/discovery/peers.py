"""The other shards' addresses, as clients report them. With etcd, its claims are used instead."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from pserver_proto.errors import InvalidArgumentError, PServerError
from pserver_proto.model.placement import Place
from pserver_proto.net.addresses import Address, parse_addresses
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import DescribeRequest

_KEPT_LISTS = 8
_PROBE_SECONDS = 1.0


class Peer(NamedTuple):
    """The daemon that serves a shard."""

    address: Address
    boot_id: str = ""  # if etcd or a record names it
    is_replaceable: bool = False  # a backup may take over, or has only just done so
    backups: tuple[Address, ...] = ()


class AddressBook:
    """Keeps several address lists, since a client's may use a tunnel or say localhost."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._lists: list[list[Address]] = []  # the likeliest first; replaced, never changed

    def learn(self, addresses: Sequence[str]) -> None:
        if addresses:
            peers = parse_addresses(addresses)
            if len(peers) != self._place.shards:
                raise InvalidArgumentError(f"{len(peers)} addresses were sent to {self._place}")
            if peers not in self._lists:  # the first keeps its place until it fails
                self._lists = [*self._lists[:1], peers, *self._lists[1 : _KEPT_LISTS - 1]]

    def image(self) -> list[list[str]]:
        """The lists in an order in which `learn` gives them back as they are."""
        return [[*map(str, peers)] for peers in (*self._lists[:1], *self._lists[:0:-1])]

    def best(self, job: str, credentials: Credentials) -> list[Address]:
        """All shards by index, from a list that works here if any does. Empty if none is known."""
        lists = self._lists
        for peers in lists if len(lists) > 1 else ():
            others = [pair for pair in enumerate(peers) if pair[0] != self._place.shard]
            if all(_leads_to(address, index, job, credentials) for index, address in others):
                self._lists = [peers, *(other for other in self._lists if other != peers)]
                return peers
        return lists[0] if lists else []


def _leads_to(address: Address, index: int, job: str, credentials: Credentials) -> bool:
    try:
        with closing(Channel(address, credentials)) as channel:
            info = channel.call("Describe", DescribeRequest(), _PROBE_SECONDS)
    except PServerError:
        return False
    return bool(info.index == index and info.job == job)
