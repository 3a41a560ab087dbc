"""socket and select on the simulated network, as far as TCP lanes need them."""

import select
import socket

from tests.simulation.network import Listener
from tests.simulation.scheduler import wait
from tests.simulation.threads import SimpleQueue


class Sockets:
    """The modules' functions. A socket's buffers have no limit, so sending never blocks."""

    def __init__(self, network):
        self.network, self.ends = network, {}  # by descriptor

    def socket(self, family=socket.AF_INET):
        return ServerSocket(self)

    def create_server(self, address, **_):
        server = ServerSocket(self)
        server.bind(address[1])
        return server

    def create_connection(self, address, timeout=None):
        return Socket(self, self.network.connect(address[1]))

    def socketpair(self):
        return [Socket(self, end) for end in self.network.pair()]

    def poll(self):
        return Poll(self.ends)


class ServerSocket:
    """It also stands for a Unix socket, which never connects: each process has its own host."""

    def __init__(self, sockets):
        self._sockets, self._listener, self._accepted = sockets, None, SimpleQueue()

    def bind(self, port):
        self._listener = Listener(self._sockets.network, port, lambda e, _: self._accepted.put(e))

    def listen(self, backlog):
        pass

    def settimeout(self, seconds):
        pass

    def connect(self, name):
        raise ConnectionRefusedError("the shard is on another host")

    def getsockname(self):
        return "127.0.0.1", self._listener.port

    def accept(self):
        if (end := self._accepted.get()) is None:
            raise OSError("the listener is closed")
        return Socket(self._sockets, end), None

    def close(self, *_):
        if self._listener:
            self._listener.close()
        self._accepted.put(None)

    def __enter__(self):
        return self

    shutdown = __exit__ = close


class Socket:
    family = socket.AF_INET

    def __init__(self, sockets, end):
        self._end, self._descriptor, self._timeout = end, next(sockets.network.numbers), None
        sockets.ends[self._descriptor] = end

    def fileno(self):
        return self._descriptor

    __hash__ = fileno  # so that sets of sockets have the same order in each run

    def setsockopt(self, *_):
        pass

    def getsockopt(self, *_):
        return b""

    def settimeout(self, seconds):
        self._timeout = seconds

    def setblocking(self, blocks):
        self._timeout = None if blocks else 0

    def send(self, data, flags=0):
        self._end.send(bytes(data))
        return len(data)

    sendall = send

    def sendmsg(self, buffers, ancillary=(), flags=0):
        return self.send(b"".join(buffers))

    def recv(self, size, flags=0):
        if not self._end.wait(self._timeout):
            raise TimeoutError("timed out") if self._timeout else BlockingIOError
        inbox = self._end.inbox
        data = inbox.popleft() if inbox else b""
        if len(data) > size:
            inbox.appendleft(data[size:])
        return data[:size]

    def recv_into(self, buffer):
        return self.recvmsg_into([buffer])[0]

    def recvmsg_into(self, buffers):
        rest = data = self.recv(sum(map(len, buffers)))
        for buffer in buffers:
            part, rest = rest[: len(buffer)], rest[len(buffer) :]
            buffer[: len(part)] = part
        return len(data), [], 0, None

    def close(self, *_):
        self._end.close()

    def __enter__(self):
        return self

    shutdown = __exit__ = close


class Poll:
    def __init__(self, ends):
        self._ends, self._watched = ends, {}

    def register(self, file, events):
        descriptor = file if isinstance(file, int) else file.fileno()
        self._watched[descriptor] = self._ends[descriptor]

    def unregister(self, descriptor):
        del self._watched[descriptor]

    def poll(self, milliseconds=None):
        def ready():
            return [(key, select.POLLIN) for key, end in self._watched.items() if end.is_readable()]

        seconds = None if milliseconds is None else milliseconds / 1000
        wait([end.changed for end in self._watched.values()], ready, seconds)
        return ready()
