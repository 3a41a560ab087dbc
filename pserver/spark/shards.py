"""The driver's side of the shards that run on executors. The keeper module has the protocol."""

import collections
import contextlib
import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from pserver.spark import keeper
from pserver_proto.errors import DeadlineError, PServerError
from pserver_proto.net.addresses import Address
from pserver_proto.net.deadline import logging_long_wait

log = logging.getLogger("pserver.spark")

_ACCEPT_SECONDS = 60.0
_TICKET_SECONDS = 2.0  # a task has sent its ticket by the time it ends
_LINES_IN_AN_ERROR = 10


class RemoteShard:
    """One lifeline, and what its keeper has reported."""

    def __init__(self, index: int, lifeline: socket.socket) -> None:
        self.address = ""
        self.status: int | None = None  # stays None if the keeper itself was lost
        self.settled = threading.Event()  # ready, or ended
        self.ended = threading.Event()
        self._index, self._lifeline = index, lifeline
        self._host = lifeline.getpeername()[0]
        self._output: collections.deque[str] = collections.deque(maxlen=_LINES_IN_AN_ERROR)

    def start(self, flags: Mapping[str, str]) -> None:
        orders = {**flags, "index": self._index}
        keeper.hold_open(self._lifeline)
        with contextlib.suppress(OSError):  # `_read` reports a broken connection
            self._lifeline.sendall(json.dumps(orders).encode() + b"\n")
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._lifeline, self._lifeline.makefile("rb") as lines:
            for line in lines:
                kind, _, text = line.decode(errors="replace").rstrip("\n").partition(" ")
                if kind == "log":
                    self._output.append(text)
                    log.info("shard %d: %s", self._index, text)
                elif kind == "ready":
                    self.address = text
                    self.settled.set()
                elif kind == "exit":
                    self.status = int(text)
        self.ended.set()
        self.settled.set()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def failure(self) -> PServerError:
        fate = f"ended with status {self.status}"
        if self.status is None:
            fate = "was lost with its executor"
        return PServerError("\n".join([f"{self} {fate}", *self._output]))

    def __str__(self) -> str:
        return f"shard {self._index} on {self._host}"


class ExecutorShards:
    """Like LocalCluster, with the daemons spread over a SparkContext's executors."""

    def __init__(self, context: Any, count: int, flags: Mapping[str, object]) -> None:
        self.token = secrets.token_urlsafe(32)
        self._context, self._count = context, count
        flags = {**flags, "shards": count, "cluster": secrets.token_hex(4), "token": self.token}
        self._flags = {name: str(value) for name, value in flags.items() if value is not None}
        self._shards: list[RemoteShard] = []
        self._cleanup = contextlib.ExitStack()

    @property
    def address(self) -> str:
        return ",".join(shard.address for shard in self._shards)

    def __enter__(self) -> Self:
        try:
            with logging_long_wait(log, "Spark to run a task for each shard"):
                for index, lifeline in enumerate(self._launch_keepers()):
                    self._shards.append(RemoteShard(index, lifeline))
                    self._shards[-1].start(self._flags)
            for shard in self._shards:
                with logging_long_wait(log, f"{shard} to start"):
                    shard.settled.wait()  # the keeper has the deadline
                self.require_alive()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def _launch_keepers(self) -> Iterator[socket.socket]:
        bind_host, host = _driver_hosts(self._context)
        family, *_, place = socket.getaddrinfo(bind_host, 0, type=socket.SOCK_STREAM)[0]
        with socket.create_server(place, family=family, backlog=socket.SOMAXCONN) as listener:
            driver = Address(host, listener.getsockname()[1])
            tasks = self._context.parallelize(range(self._count), self._count)
            # Dynamic allocation leaves an idle executor alone if it holds cached data.
            launches = tasks.map(lambda _: keeper.launch(driver)).cache()
            self._cleanup.callback(launches.unpersist)
            yield from _accept(listener, set(launches.collect()))

    def require_alive(self) -> None:
        for shard in self._shards:
            if shard.ended.is_set():
                raise shard.failure()

    @contextlib.contextmanager
    def watching(self, *interrupts: Callable[[], None]) -> Iterator[None]:
        """If a shard ends, call `interrupts` until the block exits, and raise the shard's error."""
        left = threading.Event()

        def watch() -> None:
            while not left.wait(0.1):
                if any(shard.ended.is_set() for shard in self._shards):
                    for interrupt in interrupts:
                        interrupt()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except Exception:
            self.require_alive()
            raise
        finally:
            left.set()
            watcher.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            running = [shard for shard in self._shards if not shard.ended.is_set()]
            for shard in running:
                shard.hang_up()
            for shard in running:
                with logging_long_wait(log, f"{shard} to save and stop"):
                    if not shard.ended.wait(keeper.STOP_SECONDS + _ACCEPT_SECONDS):
                        raise DeadlineError(f"{shard} did not stop")
        if kind is None and (failed := [shard for shard in running if shard.status != 0]):
            raise failed[0].failure()


def _driver_hosts(context: Any) -> tuple[str, str]:
    """Where the driver listens, and its name among the executors."""
    if context.master.partition("[")[0] == "local":
        return "127.0.0.1", "127.0.0.1"
    settings = context.getConf()
    host = settings.get("spark.driver.host")
    return settings.get("spark.driver.bindAddress", host).strip("[]"), host.strip("[]")


def _accept(listener: socket.socket, tickets: set[bytes]) -> Iterator[socket.socket]:
    """One connection for each ticket. Others, as from a task's failed attempt, are closed."""
    deadline = time.monotonic() + _ACCEPT_SECONDS
    while tickets:
        try:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            lifeline, _ = listener.accept()
        except TimeoutError:
            raise DeadlineError(f"{len(tickets)} executors did not connect to the driver") from None
        ticket = b""
        lifeline.settimeout(_TICKET_SECONDS)
        with contextlib.suppress(OSError), lifeline.makefile("rb") as reader:
            ticket = reader.read(keeper.TICKET_BYTES)
        if ticket in tickets:
            tickets.remove(ticket)
            yield lifeline
        else:
            lifeline.close()
