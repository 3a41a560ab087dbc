"""Real daemons on this machine, for as long as a `with` block lasts."""

import logging
import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from typing import Self

from pserver.launch.daemons import UNSET, ShardProcess
from pserver.launch.processes import ProcessGroup
from pserver.launch.supervisor import Supervisor
from pserver_proto.errors import DeadlineError, InvalidArgumentError, PServerError
from pserver_proto.files.locations import parse_location
from pserver_proto.limits import MAX_BACKUPS
from pserver_proto.net.deadline import logging_long_wait

log = logging.getLogger("pserver.cluster")

_STOP_SECONDS = 600.0  # writing a large checkpoint takes time


class LocalCluster:
    """Runs shards on loopback. Pass `address` to Client.

    With `backups`, each shard has so many more daemons, and any that dies is started again.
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
        backups: int | None = None,
        **flags: object,
    ) -> None:
        if not isinstance(shards, int) or shards < 1:
            raise InvalidArgumentError(f"shards must be a whole number from 1, not {shards!r}")
        self._backups = backups or 0
        if not isinstance(self._backups, int) or not 0 <= self._backups <= MAX_BACKUPS:
            raise InvalidArgumentError(
                f"backups must be a whole number from 0 to {MAX_BACKUPS}, not {backups!r}"
            )
        self._flags = flags | {
            "device": device,
            "checkpoint_dir": checkpoint_dir and str(parse_location(checkpoint_dir)),
            "shards": shards,
            "backups": int(self._backups) or None,
            "cluster": secrets.token_hex(4),
            "listen": "127.0.0.1:0",
        }
        self._count = shards
        self._restarts = bool(backups)
        self._group: ProcessGroup | None = None
        self._owner = os.getpid()
        self._shards: list[ShardProcess] = []  # daemon k holds a copy of shard k % shards
        self._cleanup = ExitStack()
        self._supervisor: Supervisor | None = None

    @property
    def address(self) -> str:
        if self._group is None:
            raise PServerError("a LocalCluster runs only within its `with` block")
        return ",".join(shard.address for shard in self._shards)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            if self._backups:
                folder = tempfile.TemporaryDirectory(prefix="pserver-", ignore_cleanup_errors=True)
                self._flags["records"] = cleanup.enter_context(folder)
            self._group, self._owner = ProcessGroup(), os.getpid()
            cleanup.callback(self._group.kill)
            self._shards = [self._start(k) for k in range(self._count * (1 + self._backups))]
            for number, shard in enumerate(self._shards):
                with logging_long_wait(log, f"{self._label(number)} to start"):
                    shard.wait_until_ready()
            if self._restarts:
                self._supervisor = Supervisor(self._shards, self._restart, self._say, self._label)
                cleanup.callback(self._supervisor.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def _label(self, number: int) -> str:
        letter = chr(ord("a") + number // self._count) if self._backups else ""
        return f"shard {number % self._count}{letter}"

    def _start(self, number: int, **flags: object) -> ShardProcess:
        assert self._group
        flags = self._flags | {"index": number % self._count} | flags
        return ShardProcess(
            self._group, flags, lambda line: self._report(self._label(number), line)
        )

    def _restart(self, number: int, address: str) -> ShardProcess:
        return self._start(number, listen=address, restore=UNSET)

    def _report(self, label: str, line: str) -> None:
        log.info("%s: %s", label, line)

    def _say(self, news: str) -> None:
        log.warning("%s", news)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._group is None or os.getpid() != self._owner:
            return
        failure = self._supervisor and self._supervisor.stop()
        self._group = None
        running = [shard for shard in self._shards if shard.process.poll() is None]
        try:
            for shard in running:
                shard.process.terminate()
                shard.process.send_signal(signal.SIGCONT)  # or a frozen one would never end
            with logging_long_wait(log, "the shards to save and stop"):
                failed = [s for s in running if s.process.wait(_STOP_SECONDS) and s.is_ready]
        except subprocess.TimeoutExpired:
            raise DeadlineError(f"a shard did not stop within {_STOP_SECONDS:.0f} s") from None
        finally:
            self._cleanup.close()
        if failed and not failure:
            failure = f"the shard at {failed[0].address} failed: {failed[0].output[-1]}"
        if failure and kind is None:
            raise PServerError(failure)
