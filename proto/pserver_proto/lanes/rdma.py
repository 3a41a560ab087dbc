"""A direct lane's socket over RDMA. service.proto describes its set-up, at LaneOffer."""

import os
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, Self

from pserver_proto.lanes.verbs import QUEUE_DEPTH, Connection, Endpoint, Port

_RING_BYTES = 2 << 20
_PIECE_BYTES = _RING_BYTES // 4  # of a write, so that copying overlaps the network
_CREDIT = 1 << 31  # in a write's number: the rest counts bytes that were read, and not written
_ENDPOINT = struct.Struct("<5IQ16s")
_ACCEPTED, _REFUSED = b"\1", b"\0"


class RdmaSocket(socket.socket):
    """Bytes go through a ring at each end. The TCP connection that it takes over carries no more,
    and shows when the peer has gone. Only `shutdown` may come from a second thread.

    It is never writable. While it has no room, it becomes readable when there may be some.
    """

    def __init__(self, tcp: socket.socket, connection: Connection) -> None:
        super().__init__(fileno=tcp.detach())
        self._rdma = connection
        self._sent = self._credited = self._arrived = self._read = self._reported = 0  # bytes
        self._writes, self._is_signalled = 0, False  # writes that have not completed
        self._unread = os.eventfd(0, os.EFD_CLOEXEC)
        self._events = select.epoll()
        for descriptor in (super().fileno(), connection.descriptor, self._unread):
            self._events.register(descriptor, select.EPOLLIN)
        self._free = weakref.finalize(self, _free, connection, self._unread, os.getpid())
        self._free.atexit = False  # a client's own exit handler may still need its lanes
        self.setblocking(True)

    @classmethod
    def dial(cls, tcp: socket.socket, port: Port, ticket: bytes) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback((connection := Connection(port, _RING_BYTES)).close)
            tcp.sendall(ticket + _ENDPOINT.pack(*connection.endpoint))
            with tcp.makefile("rb") as replies:
                if (verdict := replies.read(1)) != _ACCEPTED:
                    reason = replies.read(4096).decode(errors="replace")
                    raise OSError(
                        f"on the shard, {reason}" if verdict else "the ticket was refused"
                    )
                connection.connect(_endpoint(replies.read))
            on_failure.pop_all()
        return cls(tcp, connection)

    @classmethod
    def answer(cls, tcp: socket.socket, port: Port) -> Self:
        """After the ticket."""
        with ExitStack() as on_failure, tcp.makefile("rb") as requests:
            peer = _endpoint(requests.read)
            try:
                on_failure.callback((connection := Connection(port, _RING_BYTES)).close)
                connection.connect(peer)
            except OSError as error:
                tcp.sendall(_REFUSED + str(error).encode())
                raise
            tcp.sendall(_ACCEPTED + _ENDPOINT.pack(*connection.endpoint))
            on_failure.pop_all()
        return cls(tcp, connection)

    def fileno(self) -> int:
        return -1 if self._events.closed else self._events.fileno()

    def _advance(self) -> None:
        for number in self._rdma.completions():
            if number is None:
                self._writes -= 1
            elif number & _CREDIT:
                self._credited += number - _CREDIT
            else:
                self._arrived += number
        if self._credited > self._sent or self._arrived - self._reported > _RING_BYTES:
            raise ConnectionResetError("the peer has overrun its RDMA ring")

    def _settle(self) -> None:
        """Give the peer its room back, and be readable for as long as bytes wait."""
        if self._read - self._reported >= _PIECE_BYTES and self._writes < QUEUE_DEPTH:
            self._write(0, 0, _CREDIT + self._read - self._reported)
            self._reported = self._read
        if self._is_signalled != (self._arrived > self._read):
            self._is_signalled = not self._is_signalled
            if self._is_signalled:
                os.eventfd_write(self._unread, 1)
            else:
                os.eventfd_read(self._unread)

    def _write(self, start: int, size: int, number: int) -> None:
        self._rdma.write(start, size, number)
        self._writes += 1

    def _move(self, attempt: Callable[[], int]) -> int:
        """How many bytes `attempt` has moved, or 0 if it cannot and the peer has gone."""
        while True:
            self._advance()
            count = attempt()
            self._settle()
            if count:
                return count
            with suppress(BlockingIOError):
                super().recv(1, socket.MSG_DONTWAIT)
                return 0
            if not self.getblocking():
                raise BlockingIOError
            waiting = select.poll()  # not for unread bytes, which would not help a sender
            for descriptor in (super().fileno(), self._rdma.descriptor):
                waiting.register(descriptor, select.POLLIN)
            waiting.poll()

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:
        def send() -> int:
            first, rest = self._sent, [memoryview(buffer) for buffer in buffers]
            while rest and self._writes < QUEUE_DEPTH:
                start, room = self._sent % _RING_BYTES, _RING_BYTES - self._sent + self._credited
                piece = self._rdma.outbox[start : start + min(room, _PIECE_BYTES)]
                if not (size := _pour(rest, [piece])):
                    break
                self._write(start, size, size)
                self._sent += size
            return self._sent - first

        if not (count := self._move(send)):
            raise BrokenPipeError("the peer has closed its RDMA lane")
        return count

    def sendall(self, data: Any, flags: int = 0) -> None:
        while data:
            data = data[self.sendmsg([data]) :]

    def recvmsg_into(self, buffers: Iterable[Any], *_: Any) -> tuple[int]:  # type: ignore[override]
        def receive() -> int:
            start, size, ring = (
                self._read % _RING_BYTES,
                self._arrived - self._read,
                self._rdma.inbox,
            )
            parts = [ring[start : start + size], ring[: max(0, start + size - _RING_BYTES)]]
            self._read += (count := _pour(parts, [*buffers]))
            return count

        return (self._move(receive),)

    def recv_into(self, buffer: Any, *_: Any, **__: Any) -> int:
        return self.recvmsg_into([buffer])[0]

    def recv(self, size: int, flags: int = 0) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.recv_into(buffer)])

    def close(self) -> None:
        self._events.close()
        self._free()
        super().close()


def _free(connection: Connection, descriptor: int, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # a forked child would end its parent's connection
        connection.close()


def _endpoint(read: Callable[[int], bytes]) -> Endpoint:
    if len(data := read(_ENDPOINT.size)) < _ENDPOINT.size:
        raise ConnectionResetError("the peer has hung up")
    return Endpoint(*_ENDPOINT.unpack(data))


def _pour(sources: list[memoryview], targets: list[memoryview]) -> int:
    """Copy until either ends, and drop from both what is done. Returns the bytes."""
    total = 0
    while sources and targets:
        total += (size := min(len(sources[0]), len(targets[0])))
        targets[0][:size] = sources[0][:size]
        for views in sources, targets:
            views[:1] = [views[0][size:]] if size < len(views[0]) else []
    return total
