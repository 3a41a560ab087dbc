"""Real daemons on this machine, for as long as a `with` block lasts."""

import collections
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Self

from pserver.flags import flag_name
from pserver.launch.processes import ProcessGroup
from pserver_proto.errors import DeadlineError, InvalidArgumentError, PServerError
from pserver_proto.net.deadline import logging_long_wait

log = logging.getLogger("pserver.cluster")

_START_SECONDS = 600.0  # restoring a large checkpoint takes time
_STOP_SECONDS = 600.0  # and so does writing the last one
_READY = " is listening on "
# These flags describe one daemon, so a cluster's shards must not inherit their variables.
_OWN_FLAGS = ("etcd", "advertise", "lane_port", "metrics_port", "exit_when_done")
_OWN_VARIABLES = {f"PSERVER_{name.upper()}" for name in _OWN_FLAGS}


class ShardProcess:
    """One `pserver serve`."""

    def __init__(
        self, group: ProcessGroup, flags: dict[str, object], on_line: Callable[[str], None]
    ) -> None:
        self.address = ""
        self.output: collections.deque[str] = collections.deque(maxlen=1000)
        self._on_line = on_line
        self._settled = threading.Event()
        # -P keeps the user's own modules, in the working folder, from shadowing any of ours.
        command = [sys.executable, "-P", "-m", "pserver", "serve"]
        environment = {k: v for k, v in os.environ.items() if k not in _OWN_VARIABLES}
        for name, value in flags.items():
            if name == "token" and value is not None:  # every user can read a command line
                environment |= {"PSERVER_TOKEN": str(value), "PSERVER_TOKEN_FILE": ""}
            elif value is not None:
                command.append(f"{flag_name(name)}={value}")
        self.process = group.start(command, environment, self._read)

    def _read(self, line: str | None) -> None:
        if line is None:
            self._settled.set()
            return
        self.output.append(line)
        self._on_line(line)
        if not self.address and _READY in line:
            self.address = line.rpartition(_READY)[2]
            self._settled.set()

    def wait_until_ready(self) -> None:
        if not self._settled.wait(_START_SECONDS):
            raise DeadlineError(f"a shard did not start within {_START_SECONDS:.0f} s")
        if not self.address:
            raise PServerError("a shard failed to start: " + "\n".join(list(self.output)[-20:]))


class LocalCluster:
    """Runs shards on loopback. Pass `address` to Client.

    Further keywords are flags of `pserver serve`, such as `lease=5` or `checkpoint_every=30`.
    `token` reaches the daemons as a variable, and defaults to $PSERVER_TOKEN.
    The daemons' output goes to the "pserver.cluster" logger. With a `checkpoint_dir`, leaving the
    block writes a last checkpoint, and raises if that fails. The daemons die with this process.
    """

    def __init__(
        self,
        shards: int = 2,
        *,
        device: str | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        **flags: object,
    ) -> None:
        if not isinstance(shards, int) or shards < 1:
            raise InvalidArgumentError(f"shards must be a whole number from 1, not {shards!r}")
        self._flags = flags | {
            "device": device,
            "checkpoint_dir": checkpoint_dir and os.fspath(checkpoint_dir),
            "shards": shards,
            "cluster": secrets.token_hex(4),
            "listen": "127.0.0.1:0",
        }
        self._count = shards
        self._group: ProcessGroup | None = None
        self._owner = os.getpid()
        self._shards: list[ShardProcess] = []

    @property
    def address(self) -> str:
        if self._group is None:
            raise PServerError("a LocalCluster runs only within its `with` block")
        return ",".join(shard.address for shard in self._shards)

    def __enter__(self) -> Self:
        self._group, self._owner = ProcessGroup(), os.getpid()
        try:
            self._shards = [self._start(index) for index in range(self._count)]
            for index, shard in enumerate(self._shards):
                with logging_long_wait(log, f"shard {index} to start"):
                    shard.wait_until_ready()
        except BaseException:
            self._group.kill()
            raise
        return self

    def _start(self, index: int, **flags: object) -> ShardProcess:
        assert self._group
        flags = self._flags | {"index": index} | flags
        return ShardProcess(self._group, flags, lambda line: self._report(index, line))

    def _report(self, index: int, line: str) -> None:
        log.info("shard %d: %s", index, line)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._group is None or os.getpid() != self._owner:
            return
        group, self._group = self._group, None
        running = [shard for shard in self._shards if shard.process.poll() is None]
        try:
            for shard in running:
                shard.process.terminate()
            with logging_long_wait(log, "the shards to save and stop"):
                failed = [shard for shard in running if shard.process.wait(_STOP_SECONDS)]
        except subprocess.TimeoutExpired:
            raise DeadlineError(f"a shard did not stop within {_STOP_SECONDS:.0f} s") from None
        finally:
            group.kill()
        if failed and kind is None:
            raise PServerError(f"the shard at {failed[0].address} failed: {failed[0].output[-1]}")
