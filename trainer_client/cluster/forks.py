"""Keeps a forked child, such as a DataLoader worker, away from its parent's connections."""

import contextlib
import ctypes
import math
import os
import socket
import stat
import time
import weakref

from pserver_proto.errors import StateError
from trainer_client.cluster.shards import Shards

_open: weakref.WeakSet[Shards] = weakref.WeakSet()
_inherited_grpc = False
_last_close = -math.inf
_WIND_DOWN_SECONDS = 0.25


def watch(shards: Shards) -> None:
    _open.add(shards)


def note_close() -> None:
    global _last_close
    _last_close = time.monotonic()


def _let_grpc_wind_down() -> None:
    """gRPC's threads end some milliseconds after its last channel. A child forked before then would
    hang in a Client of its own."""
    time.sleep(max(0, _last_close + _WIND_DOWN_SECONDS - time.monotonic()))


def require_usable_grpc() -> None:
    if _inherited_grpc:
        raise StateError(
            "this process was forked while a Client was open, and gRPC cannot work in it; "
            'start it with multiprocessing\'s "spawn" or "forkserver" method'
        )


def _close_in_child() -> None:
    """Close the child's copies of the sockets, or shards would not see the parent die."""
    global _inherited_grpc
    ports = set()
    for shards in _open:
        if shards.closed.is_set():
            continue
        _inherited_grpc = True
        # Never finalised here: that would call into gRPC, whose threads did not come along.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(shards))
        if shards.discovery:
            ports |= {endpoint.port for endpoint in shards.discovery.url.endpoints}
        for link in shards.links:
            ports.add(link.address.port)
            if link.lane:
                link.lane.socket.close()
    if ports:
        _blank_connections_to(ports)


def _blank_connections_to(ports: set[int]) -> None:
    """gRPC does not say which descriptors are its own, so they are found by the port they lead to.

    Their numbers stay taken, since gRPC still holds them.
    """
    with open(os.devnull, "rb") as null:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _peer_port(descriptor) in ports:
                    os.dup2(null.fileno(), descriptor, inheritable=False)


def _peer_port(descriptor: int) -> int | None:
    # SOCK_NONBLOCK makes Python leave the blocking mode alone, which the parent shares.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    with socket.socket(socket.AF_INET6, kind, 0, os.dup(descriptor)) as copy:
        peer = copy.getpeername()
    return int(peer[1]) if isinstance(peer, tuple) else None


# gRPC would restart its threads in each forked child, where they can abort the process. It reads
# this when the first channel opens.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.register_at_fork(before=_let_grpc_wind_down, after_in_child=_close_in_child)
