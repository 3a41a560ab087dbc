"""Parsing the addresses of shards and of etcd, and listening on one."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

from pserver_proto.errors import InvalidArgumentError, PServerError
from pserver_proto.limits import MAX_SHARDS

DEFAULT_PORT = 7164
_ETCD_PORT = 2379
_MAX_LIST_LENGTH = MAX_SHARDS * 300
_ETCD_URL = re.compile(r"(?i:etcd(?P<s>s?))://(?P<hosts>[^/]+)(?P<job>(?:/+[\w.-]+)*)/*", re.ASCII)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        """Whether it means every interface, however it is spelt. No name is looked up."""
        return any(ip.is_unspecified for ip in _resolve(self.host, socket.AI_NUMERICHOST))

    @property
    def is_loopback(self) -> bool:
        ips = _resolve(self.host, 0)
        return bool(ips) and all(ip.is_loopback for ip in ips)


def _resolve(host: str, flags: int) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    except (OSError, UnicodeError):
        return []
    ips = [ipaddress.ip_address(where[0]) for *_, where in found]
    return [getattr(ip, "ipv4_mapped", None) or ip for ip in ips]


class EtcdUrl(NamedTuple):
    endpoints: tuple[Address, ...]
    job: str  # empty for the root
    encrypted: bool

    def __str__(self) -> str:
        hosts = ",".join(map(str, self.endpoints))
        return f"etcd{'s' * self.encrypted}://{hosts}/{self.job}"


def is_etcd_url(text: object) -> bool:
    return isinstance(text, str) and text.strip().lower().startswith(("etcd://", "etcds://"))


def parse_etcd_url(text: str) -> EtcdUrl:
    """Read "etcd://host:port[,host...]/job". With "etcds", the connection uses TLS."""
    if "@" in text:  # checked first, so that no error repeats a password
        raise InvalidArgumentError(
            "an etcd address takes no password; set PSERVER_ETCD_USER and PSERVER_ETCD_PASSWORD"
        )
    match = _ETCD_URL.fullmatch(text.strip())
    if not match:
        raise InvalidArgumentError(
            f"{text!r} is not an address such as etcd://host:{_ETCD_PORT}/job, "
            "where the job has letters, digits, '_', '.', '-' and '/'"
        )
    job = "/".join(filter(None, match["job"].split("/")))
    return EtcdUrl(tuple(parse_addresses(match["hosts"], _ETCD_PORT)), job, bool(match["s"]))


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """Read "host:port", "host", "[::1]:port" or "::1"."""
    text = text.strip()
    if _is_ipv6(text):
        return Address(text, default_port)
    match = _HOST_AND_PORT.fullmatch(text)
    port = int(match["port"] or default_port) if match else 0
    if not match or port > 65535 or (match["v6"] and not _is_ipv6(match["v6"])):
        raise InvalidArgumentError(f"{text!r} is not an address such as host:{default_port}")
    return Address(match["v6"] or match["host"], port)


def parse_addresses(text: str | Iterable[str], default_port: int = DEFAULT_PORT) -> list[Address]:
    """Read addresses that are separated by commas or white space."""
    joined = text if isinstance(text, str) else ",".join(map(str, text))
    if len(joined) > _MAX_LIST_LENGTH:
        raise InvalidArgumentError(f"an address list is past the limit of {_MAX_LIST_LENGTH} bytes")
    tight = re.sub(r" ?: ?(?=[0-9]+ ?(,|$))", ":", " ".join(joined.split()))
    parts = tight.replace(",", " ").split()
    if not parts:
        raise InvalidArgumentError(f"{joined[:40]!r} holds no address")
    return [parse_address(part, default_port) for part in parts]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def listen_tcp(address: Address) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(
            where, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        raise PServerError(f"cannot listen on {address}: {error.strerror}") from None
