"""The client's end of a lane, on each transport. Lanes move frames, and know nothing of rounds."""

import collections
import contextlib
import os
import queue
import socket
import threading
from typing import Protocol, Self

import grpc

from pserver_proto import frames
from pserver_proto.addresses import Address
from pserver_proto.channels import Channel
from pserver_proto.errors import PServerError
from pserver_proto.tensors import Array
from trainer_client.payload import Payload

_GRPC_WINDOW = 8


class Lane(Protocol):
    """No method blocks. OSError or UnavailableError means that the lane has broken."""

    socket: socket.socket  # readable when `receive` may have something

    def has_room(self) -> bool: ...

    def send(self, message: bytes, payload: Payload) -> None:
        """The payload must stay untouched until the reply."""

    def is_flushed(self) -> bool: ...

    def flush(self) -> None:
        """Send on. Until `is_flushed`, call it whenever the socket is writable."""

    def receive(self, into: Payload) -> bytes | None:
        """The next reply's message, once it and its payload are all there."""

    def close(self) -> None: ...


class SocketLane:
    """A direct lane. With a ring, payloads pass through it and only the rest through the socket."""

    def __init__(self, connection: socket.socket, ring: list[Array]) -> None:
        self.socket, self._ring = connection, ring
        connection.setblocking(False)
        self._sent = self._answered = 0
        self._outbox: list[memoryview] = []
        self._staged_out, self._staged_in = frames.Scratch(), frames.Scratch()
        self._prefix = memoryview(bytearray(frames.PREFIX.size))
        self._inbox = [self._prefix]
        self._message: bytearray | None = None  # None while the prefix is being read
        self._to_scatter: Array | None = None

    @classmethod
    def over_tcp(cls, address: Address, ticket: bytes, timeout: float) -> Self:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.create_connection(address, timeout))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(ticket)
            if connection.recv(1) != b"\1":
                raise ConnectionResetError("the ticket was refused")
            on_failure.pop_all()
        return cls(connection, [])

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
        return cls(connection, ring)

    def has_room(self) -> bool:
        return not self._outbox and not (
            self._ring and self._sent - self._answered >= len(self._ring)
        )

    def send(self, message: bytes, payload: Payload) -> None:
        in_ring = bool(self._ring) and payload.size <= frames.SLOT_BYTES
        self._outbox = [memoryview(frames.encode_head(message, payload.size, in_ring))]
        if in_ring:
            payload.gather(self._ring[self._sent % frames.RING_SLOTS][: payload.size])
        elif payload.size:
            direct = payload.direct_buffers()
            self._outbox += direct or [payload.gather(self._staged_out.take(payload.size)).data]
        self._sent += 1
        self.flush()

    def is_flushed(self) -> bool:
        return not self._outbox

    def flush(self) -> None:
        if self._outbox:
            try:
                count = self.socket.sendmsg(self._outbox, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            frames.skip_bytes(self._outbox, count)

    def receive(self, into: Payload) -> bytes | None:
        if not self._fill():
            return None
        if self._message is None:
            self._expect_body(into)
            if not self._fill():
                return None
        if self._to_scatter is not None:
            into.scatter(self._to_scatter)
        message = bytes(self._message or b"")
        self._inbox, self._message, self._to_scatter = [self._prefix], None, None
        self._answered += 1
        return message

    def _expect_body(self, into: Payload) -> None:
        message_size, size, in_ring = frames.decode_prefix(self._prefix, bool(self._ring))
        self._message = bytearray(message_size)
        self._inbox = [memoryview(self._message)] if message_size else []
        if not size:  # also how an error comes
            return
        into.expect(size)
        if in_ring:
            self._to_scatter = self._ring[self._answered % frames.RING_SLOTS][:size]
        elif direct := into.direct_buffers():
            self._inbox += direct
        else:
            self._to_scatter = self._staged_in.take(size)
            self._inbox.append(self._to_scatter.data)

    def _fill(self) -> bool:
        if self._inbox:
            try:
                count = self.socket.recvmsg_into(self._inbox)[0]
            except BlockingIOError:
                return False
            if not count:
                raise ConnectionResetError("the shard closed the lane")
            frames.skip_bytes(self._inbox, count)
        return not self._inbox

    def close(self) -> None:
        self.socket.close()


class GrpcLane:
    """The Exchange stream. A thread reads it, and rings a socket once for each reply."""

    def __init__(self, channel: Channel) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: collections.deque[bytes | Exception] = collections.deque()
        self._unanswered = 0
        self._staged = frames.Scratch()
        self._call = channel.exchange(iter(self._requests.get, None))
        self.socket, self._bell = socket.socketpair()
        self.socket.setblocking(False)
        threading.Thread(target=self._read, args=(channel,), daemon=True).start()

    def _read(self, channel: Channel) -> None:
        failure: PServerError | OSError = ConnectionResetError("the shard closed the lane")
        with self._bell, contextlib.suppress(OSError):
            try:
                for frame in self._call:
                    self._replies.append(frame)
                    self._bell.send(b"\1", socket.MSG_NOSIGNAL)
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

    def is_flushed(self) -> bool:
        return True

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
        self._unanswered -= 1
        return message

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)
        self.socket.close()
