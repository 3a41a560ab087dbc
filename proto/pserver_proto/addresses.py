"""Addresses as people type them."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from pserver_proto.errors import InvalidArgumentError

DEFAULT_PORT = 7164
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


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
    """Read addresses that commas or white space set apart."""
    joined = text if isinstance(text, str) else ",".join(map(str, text))
    parts = re.sub(r"\s*:\s*(?=[0-9]+\s*(,|$))", ":", joined).replace(",", " ").split()
    if not parts:
        raise InvalidArgumentError(f"{text!r} holds no address")
    return [parse_address(part, default_port) for part in parts]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
