"""Keeps programs that look names up, or listen on every interface, off the network."""

import os
import socket

from tests.support.tools import require


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def only_loopback():
    """The start of a command that runs the rest in a network namespace of its own."""
    require("unshare", "ip")
    return [
        "unshare",
        "--net",
        *["--map-root-user"] * (os.geteuid() != 0),
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
