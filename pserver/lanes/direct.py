"""The shard's end of direct lanes: TCP, TLS, RDMA, and shared memory beside a Unix socket."""

import contextlib
import fcntl
import itertools
import logging
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from pserver.lanes.session import LaneSession, LaneSessions
from pserver_proto.errors import ExhaustedError, PServerError
from pserver_proto.limits import MAX_LANES
from pserver_proto.model.tensors import Array
from pserver_proto.service_pb2 import LaneOffer, OpenLaneRequest
from pserver_proto.wire import frames
from pserver_proto.wire.waiting import Waiter, wake_for

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)

_TICKET_SECONDS = 10.0
_KEEPALIVE_SECONDS = 60
_PACKET_BYTES = 64 << 10  # at most, as the kernel hands them over


class _Ticket(NamedTuple):
    end: float = 0.0
    is_for_rdma: bool = False


class LaneServer:
    """Each lane has a thread. Only a ticket, which gRPC hands out, opens one."""

    def __init__(
        self, tcp: socket.socket | None, tls: "SSLContext | None" = None, rdma_device: str = ""
    ) -> None:
        self._port: int = tcp.getsockname()[1] if tcp else 0
        self._tls, self._rdma_device = tls, rdma_device
        self.unix_name = ""
        self._listeners = [tcp] if tcp else []
        try:
            os.close(_sealed_memory(1))  # to learn whether this system can make a ring
            name = f"pserver-{secrets.token_hex(12)}"
            self._listeners.append(_listen_abstract(name))
            self.unix_name = name
        except OSError as error:
            log.info("this shard offers no shared memory: %s", error)
        self._lock = threading.Lock()
        self._tickets: dict[bytes, _Ticket] = {}
        self._connections: set[socket.socket] = set()
        self._lanes: dict[bytes, _Lane] = {}  # by the ticket that opened each
        self._sessions: LaneSessions | None = None
        self._closed = False
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def serve(self, sessions: LaneSessions | None) -> None:
        """End all lanes, and give these the later ones."""
        with self._lock:
            self._sessions, self._tickets = sessions, {}
            _shut_down(self._connections)

    def close(self) -> None:
        self._closed = True
        self.serve(None)
        _shut_down(self._listeners)
        for listener in self._listeners:
            listener.close()

    def offer(self, request: OpenLaneRequest) -> LaneOffer:
        """All but the field `shard`."""
        if request.direct:
            self._end_lane(request.last_ticket)
        return LaneOffer(
            ticket=self.issue_ticket(rdma=request.rdma) if request.direct else b"",
            tcp_port=0 if self._tls else self._port,
            tls_port=self._port if self._tls else 0,
            unix_name=self.unix_name,
            lane_is_idle=bool(request.last_ticket) and self._is_idle(request.last_ticket),
        )

    def issue_ticket(self, *, rdma: bool = False) -> bytes:
        ticket, now = secrets.token_bytes(frames.TICKET_BYTES), time.monotonic()
        with self._lock:
            self._tickets = {old: own for old, own in self._tickets.items() if own.end > now}
            if len(self._tickets) + len(self._connections) >= MAX_LANES:
                raise ExhaustedError(f"this shard has reached the limit of {MAX_LANES} lanes")
            self._tickets[ticket] = _Ticket(now + _TICKET_SECONDS, rdma and not self._tls)
        return ticket

    def _is_idle(self, ticket: bytes) -> bool:
        """Whether that ticket's lane is gone, or has no whole request that awaits its answer."""
        lane = self._lanes.get(ticket)
        return not (lane and lane.is_answering)

    def _end_lane(self, ticket: bytes) -> None:
        """The client has given the lane up, but a silent network may not have passed that on."""
        with self._lock, contextlib.suppress(OSError):
            if lane := self._lanes.get(ticket):
                lane.end()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            try:
                connection, _ = listener.accept()
            except OSError as error:
                if not self._closed:
                    log.warning("cannot accept a lane: %s", error)
                    time.sleep(0.1)
                continue
            with self._lock:
                if not self._tickets or len(self._connections) >= MAX_LANES:
                    connection.close()
                    continue
                self._connections.add(connection)
            lane = threading.Thread(target=self._serve, args=(connection,), daemon=True)
            try:
                lane.start()
            except RuntimeError as error:  # the client tries again, and the other lanes go on
                log.warning("cannot serve a lane: %s", error)
                self._forget(connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_TICKET_SECONDS)
            if connection.family != socket.AF_UNIX:
                _tune(connection)
                if self._tls:
                    from pserver_proto.lanes.tls import secure  # ssl is slow to import

                    wrap = partial(secure, context=self._tls, host=None)
                    connection = self._wrapped(connection, wrap)
            ticket = _receive(connection, frames.TICKET_BYTES)
            with self._lock:
                sessions, terms = self._sessions, self._tickets.pop(ticket, _Ticket())
                if terms.end < time.monotonic() or not sessions:
                    return
            session = sessions.open()  # before the client is told that it has a lane
            ring: list[Array] = []
            if connection.family == socket.AF_UNIX:
                ring = _share_ring(connection)
            elif terms.is_for_rdma:
                connection = self._wrapped(connection, self._answer_rdma)
            else:
                connection.sendall(b"\1")
            connection.settimeout(None)
            lane = _Lane(connection, ring, session)
            with self._lock:
                self._lanes[ticket] = lane
            try:
                lane.serve()
            finally:
                with self._lock:
                    del self._lanes[ticket]
        except (OSError, EOFError):
            pass  # the client reconnects, or its membership ends by other means
        except Exception:  # it costs only this lane, which the client opens again
            log.exception("a lane failed")
        finally:
            self._forget(connection)

    def _wrapped(
        self, plain: socket.socket, wrap: Callable[[socket.socket], socket.socket]
    ) -> socket.socket:
        """`wrap` may wait, and `serve` can end the connection meanwhile."""
        with plain.dup() as copy:
            wrapped = wrap(copy)
        with self._lock:
            self._connections.add(wrapped)
        self._forget(plain)
        return wrapped

    def _answer_rdma(self, connection: socket.socket) -> socket.socket:
        from pserver_proto.lanes.rdma import RdmaSocket
        from pserver_proto.lanes.verbs import Port

        return RdmaSocket.answer(connection, Port.parse(self._rdma_device))

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.discard(connection)
        connection.close()


class _Lane:
    def __init__(self, connection: socket.socket, ring: list[Array], session: LaneSession) -> None:
        self.is_answering = False
        self._socket, self._ring, self._session = connection, ring, session
        self._slot: Array | None = None  # of the request at hand
        self._scratch = frames.Scratch()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def serve(self) -> None:
        try:
            for reply, data in self._session.serve(self._frames(), self._buffer):
                self.is_answering = False
                self._send_frame(reply, data)
        except PServerError as error:  # a malformed head
            self._send_frame(self._session.refuse(error), frames.NO_BYTES)
        # Closing with requests unread would reset the connection, and lose the error.
        while self._socket.recv(1 << 16):
            pass

    def end(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)

    def _frames(self) -> Iterator[tuple[bytes, Array]]:
        waiter = Waiter(owns_thread=True)
        for slot in itertools.cycle(self._ring or [None]):
            self._slot = slot
            frame = self._receive_frame()
            self.is_answering = True
            yield frame
            waiter.wait(self._poller, None)

    def _buffer(self, size: int) -> Array:
        if self._slot is not None and size <= frames.SLOT_BYTES:
            return self._slot[:size]
        return self._scratch.take(size)

    def _receive_frame(self) -> tuple[bytes, Array]:
        head = _receive(self._socket, frames.HEAD_BYTES)
        message, missing, size, in_ring = frames.decode_head(head, self._slot is not None)
        if missing:
            message += _receive(self._socket, missing)
        if not size:
            return message, frames.NO_BYTES
        payload = self._buffer(size)  # where a reply of its size belongs, since it may become one
        if not in_ring:
            self._session.meter.begin()
            self._receive_into(payload.data)
        return message, payload

    def _receive_into(self, buffer: memoryview) -> None:
        while buffer:
            if len(buffer) > _PACKET_BYTES:
                wake_for(self._socket, len(buffer))
                self._poller.poll()
                wake_for(self._socket, 1)
            count = self._socket.recv_into(buffer)
            if not count:
                raise EOFError
            buffer = buffer[count:]

    def _send_frame(self, message: bytes, payload: Array) -> None:
        size = len(payload)
        in_ring = self._slot is not None and 0 < size <= frames.SLOT_BYTES
        head = frames.encode_head(message, size, in_ring)
        if in_ring or not size:
            self._socket.sendall(head)
            return
        buffers = [memoryview(head), payload.data]
        unsent = len(head) + size
        while unsent := unsent - (count := self._socket.sendmsg(buffers)):
            frames.skip_bytes(buffers, count)


def _tune(tcp: socket.socket) -> None:
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)


def _share_ring(connection: socket.socket) -> list[Array]:
    descriptor = _sealed_memory(frames.RING_BYTES)
    try:
        ring = frames.map_ring(descriptor)
        socket.send_fds(connection, [b"\1"], [descriptor])
        return ring
    finally:
        os.close(descriptor)


def _shut_down(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _listen_abstract(name: str) -> socket.socket:
    """A Unix socket with no file, which only Linux has."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def _sealed_memory(size: int) -> int:
    """A memfd, since it has no name to leak. The seals keep a client from shrinking it."""
    with contextlib.ExitStack() as on_failure:
        try:
            descriptor = os.memfd_create("pserver-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            on_failure.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except AttributeError as error:  # on macOS, and in conda's Python
            raise OSError(f"this Python has no {error.name}") from None
        on_failure.pop_all()
    return descriptor


def _receive(connection: socket.socket, size: int) -> bytes:
    received = connection.recv(size, socket.MSG_WAITALL)
    while len(received) < size:
        if not (part := connection.recv(size - len(received), socket.MSG_WAITALL)):
            raise EOFError
        received += part
    return received
