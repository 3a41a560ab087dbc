"""A direct lane's replies, in whatever pieces TCP delivers them."""

import select
import socket
import struct

import numpy as np
import pytest

from pserver_proto.lanes.ends import SocketLane
from pserver_proto.lanes.payload import Payload, payload_of
from pserver_proto.wire.frames import RING_BYTES, SLOT_BYTES, map_ring


@pytest.mark.parametrize("piece", [1, 100, 256, 5000])
@pytest.mark.parametrize("parts", [1, 50], ids=["direct", "staged"])
def test_replies_of_any_length_arrive_whole(piece, parts):
    rng = np.random.default_rng(0)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lane = SocketLane(near, [], window=1)
        for length, size in [(0, 0), (0, 400), (243, 400), (244, 0), (245, 0), (900, 400), (1, 0)]:
            message, payload, out = rng.bytes(length), rng.bytes(size), np.zeros(size, np.uint8)
            into = Payload(np.split(out, parts), out.dtype, size)
            frame = (struct.pack("<III", length, size, 0) + message).ljust(256, b"\0") + payload
            lane.send(b"", payload_of(np.zeros(1)))
            assert not lane.has_room()
            *early, last = (frame[at : at + piece] for at in range(0, len(frame), piece))
            for part in early:
                far.sendall(part)
                assert lane.receive(into) is None
            far.sendall(last)
            received = None
            while received is None:
                assert select.select([near], [], [], 20)[0], "the lane would never wake"
                received = lane.receive(into)
            assert (received, out.tobytes()) == (message, payload)
            assert lane.has_room()


@pytest.mark.parametrize("ring, requests", [([], 300), ([np.empty(SLOT_BYTES, np.uint8)] * 4, 4)])
def test_small_requests_fill_a_ring_but_not_a_tcp_window(ring, requests):
    near, far = socket.socketpair()
    with near, far:
        lane, sent = SocketLane(near, ring, window=4 * SLOT_BYTES), 0
        while lane.has_room() and sent < 300:
            lane.send(b"", payload_of(np.zeros(16)))
            sent += bool(far.recv(1000))
    assert sent == requests


@pytest.mark.parametrize("size", [RING_BYTES - 1, RING_BYTES + SLOT_BYTES])
def test_a_ring_of_another_size_is_refused(tmp_path, size):
    with open(tmp_path / "ring", "wb+") as file:
        file.truncate(size)
        with pytest.raises(OSError, match=f"ring has {size} bytes"):
            map_ring(file.fileno())
