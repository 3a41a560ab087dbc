"""The calling end of a lane, on each transport. Lanes move frames, and know nothing of rounds."""

import collections
import contextlib
import os
import queue
import socket
import threading
import time
from typing import TYPE_CHECKING, Protocol, Self

import grpc

from pserver_proto.errors import PServerError
from pserver_proto.lanes.payload import Payload
from pserver_proto.model.placement import SLAB_BYTES
from pserver_proto.model.tensors import Array
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import Channel
from pserver_proto.wire import frames
from pserver_proto.wire.waiting import wake_for

if TYPE_CHECKING:
    from ssl import SSLContext

_GRPC_WINDOW = 8  # requests without a reply
_BYTES_A_SECOND = 3e9  # about the most that one lane moves
_CONNECT_SECONDS = 2.0  # a firewall may never answer; a busy shard's kernel does so at once
# Python ignores SIGPIPE, so this matters only to a program that has restored the default action.
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSED = "the shard closed the lane"


class Lane(Protocol):
    """No method blocks. OSError or UnavailableError means that the lane has broken."""

    socket: socket.socket  # readable when `receive` may have something
    unsent: int  # bytes; while there are any, call `flush` whenever the socket is writable

    def has_room(self) -> bool: ...

    def send(self, message: bytes, payload: Payload) -> None:
        """The payload must stay untouched until the reply."""

    def flush(self) -> None: ...

    def receive(self, into: Payload) -> bytes | None:
        """The next reply's message, once it and its payload are all there."""

    def close(self) -> None: ...


class _Body:
    """What follows a reply's first bytes: the rest of a long message, and the payload."""

    def __init__(
        self, start: bytes, missing: int, into: Payload, size: int, scratch: frames.Scratch
    ) -> None:
        self._start, self._rest, self._into = start, bytearray(missing), into
        self._size, self._missing, self._has_waited = size, missing + size, False
        self._staged: Array | None = None
        direct = into.direct_buffers() if size else []
        if direct is None:
            self._staged = scratch.take(size)
            direct = [self._staged.data]
        self._buffers = [memoryview(self._rest), *direct]

    def read(self, connection: socket.socket) -> bytes | None:
        """The whole message, once the payload is in its place."""
        count = connection.recvmsg_into(self._buffers)[0]
        if not count:
            raise ConnectionResetError(_CLOSED)
        self._missing -= count
        if self._missing:
            frames.skip_bytes(self._buffers, count)
            wake_for(connection, self._missing)
            self._has_waited = True
            return None
        if self._has_waited:
            wake_for(connection, 1)
        if self._staged is not None:
            self._into.scatter(self._staged)
        if self._size:
            self._into.note_filled()
        return self._start + self._rest


def _connect(address: Address, timeout: float) -> socket.socket:
    connection = socket.create_connection(address, min(timeout, _CONNECT_SECONDS))
    connection.settimeout(timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class SocketLane:
    """A direct lane. With a ring, payloads pass through it and only the rest through the socket.

    It has room while unanswered requests take under `window` bytes. In a ring each takes a slot.
    """

    def __init__(self, connection: socket.socket, ring: list[Array], window: int) -> None:
        self.socket, self._ring, self._room = connection, ring, window
        connection.setblocking(False)
        self.unsent = 0
        self._sent = self._answered = 0
        self._taken: collections.deque[int] = collections.deque()  # by each unanswered request
        self._outbox: list[memoryview] = []
        self._staged_out, self._staged_in = frames.Scratch(), frames.Scratch()
        self._head = b""  # of the next reply
        self._body: _Body | None = None

    @classmethod
    def over_tcp(
        cls, address: Address, ticket: bytes, timeout: float, tls: "SSLContext | None"
    ) -> Self:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(_connect(address, timeout))
            if tls:
                from pserver_proto.lanes.tls import secure  # ssl is slow to import

                connection = on_failure.enter_context(secure(connection, tls, address.host))
            started = time.perf_counter()
            with contextlib.suppress(OSError):  # the read then tells why, such as by a TLS alert
                connection.sendall(ticket)
            if connection.recv(1) != b"\1":
                raise ConnectionResetError("the ticket was refused")
            on_failure.pop_all()
        # Enough to fill the link. More frames would fall out of the CPU's cache while they wait.
        in_transit = int((time.perf_counter() - started) * _BYTES_A_SECOND)
        return cls(connection, [], 2 * SLAB_BYTES + in_transit)

    @classmethod
    def over_rdma(cls, address: Address, ticket: bytes, timeout: float) -> Self:
        from pserver_proto.lanes.rdma import RdmaSocket
        from pserver_proto.lanes.verbs import Port

        port = Port.parse(os.environ.get("PSERVER_RDMA_DEVICE", ""))
        with _connect(address, timeout) as connection:
            return cls(RdmaSocket.dial(connection, port, ticket), [], 2 * SLAB_BYTES)

    @classmethod
    def over_shared_memory(cls, unix_name: str, ticket: bytes, timeout: float) -> Self:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(f"\0{unix_name}")
            connection.sendall(ticket)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                raise ConnectionResetError("the ticket was refused")
            try:
                ring = frames.map_ring(descriptors[0])
            finally:
                os.close(descriptors[0])
            on_failure.pop_all()
        return cls(connection, ring, frames.RING_SLOTS * frames.SLOT_BYTES)

    def has_room(self) -> bool:
        return not self.unsent and self._room > 0

    def send(self, message: bytes, payload: Payload) -> None:
        size = payload.size
        in_ring = 0 < size <= frames.SLOT_BYTES and bool(self._ring)
        head = frames.encode_head(message, size, in_ring)
        self._outbox, self.unsent = [memoryview(head)], len(head)
        if in_ring:
            payload.gather(self._ring[self._sent % frames.RING_SLOTS][:size])
        elif size:
            direct = payload.direct_buffers()
            self._outbox += direct or [payload.gather(self._staged_out.take(size)).data]
            self.unsent += size
        self._sent += 1
        self._taken.append(frames.SLOT_BYTES if self._ring else size)
        self._room -= self._taken[-1]
        self.flush()

    def flush(self) -> None:
        try:
            count = self.socket.sendmsg(self._outbox, (), _NO_SIGPIPE)
        except BlockingIOError:
            return
        self.unsent -= count
        if self.unsent:
            frames.skip_bytes(self._outbox, count)
        else:
            self._outbox = []

    def receive(self, into: Payload) -> bytes | None:
        try:
            message = self._body.read(self.socket) if self._body else self._read_head(into)
        except BlockingIOError:
            return None
        if message is not None:
            self._body, self._answered = None, self._answered + 1
            self._room += self._taken.popleft()
        return message

    def _read_head(self, into: Payload) -> bytes | None:
        part = self.socket.recv(frames.HEAD_BYTES - len(self._head))
        if not part:
            raise ConnectionResetError(_CLOSED)
        self._head += part
        if len(self._head) < frames.HEAD_BYTES:
            return None
        message, missing, size, in_ring = frames.decode_head(self._head, bool(self._ring))
        self._head = b""
        if size:  # an error comes with none
            into.expect(size)
            if in_ring:
                into.scatter(self._ring[self._answered % frames.RING_SLOTS][:size])
                into.note_filled()
                size = 0
        if not size and not missing:
            return message
        self._body = _Body(message, missing, into, size, self._staged_in)
        return self._body.read(self.socket)

    def close(self) -> None:
        self.socket.close()


class GrpcLane:
    """The Exchange stream. A thread reads it, and writes a byte to a socket for each reply."""

    def __init__(self, channel: Channel) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: collections.deque[bytes | Exception] = collections.deque()
        self.unsent = self._unanswered = 0
        self._staged = frames.Scratch()
        self._call = channel.exchange(iter(self._requests.get, None))
        self.socket, self._signal = socket.socketpair()
        self.socket.setblocking(False)
        threading.Thread(target=self._read, args=(channel,), daemon=True).start()

    def _read(self, channel: Channel) -> None:
        failure: PServerError | OSError = ConnectionResetError(_CLOSED)
        with self._signal, contextlib.suppress(OSError):
            try:
                for frame in self._call:
                    self._replies.append(frame)
                    self._signal.send(b"\1", _NO_SIGPIPE)
            except grpc.RpcError as error:
                failure = channel.translate(error)
            self._replies.append(failure)

    def has_room(self) -> bool:
        return self._unanswered < _GRPC_WINDOW

    def send(self, message: bytes, payload: Payload) -> None:
        buffers = payload.direct_buffers()
        if buffers is None:
            buffers = [payload.gather(self._staged.take(payload.size)).data]
        self._requests.put(frames.encode_for_grpc(message, buffers))
        self._unanswered += 1

    def flush(self) -> None:
        pass

    def receive(self, into: Payload) -> bytes | None:
        try:
            self.socket.recv(1)
        except BlockingIOError:
            return None
        reply = self._replies.popleft()
        if isinstance(reply, Exception):
            raise reply
        message, data = frames.decode_from_grpc(reply)
        if len(data):
            into.expect(len(data))
            into.scatter(data)
            into.note_filled()
        self._unanswered -= 1
        return message

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)
        self.socket.close()
