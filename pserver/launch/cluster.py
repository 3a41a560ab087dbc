"""Real daemons on this machine, for as long as a `with` block lasts."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from pserver.discovery.file_records import FileLayouts
from pserver.launch.daemons import UNSET, ShardProcess
from pserver.launch.processes import ProcessGroup
from pserver.launch.supervisor import Supervisor
from pserver_proto.errors import DeadlineError, InvalidArgumentError, PServerError
from pserver_proto.files.locations import parse_location
from pserver_proto.limits import MAX_BACKUPS, MAX_SHARDS
from pserver_proto.net.credentials import Credentials, read_secret
from pserver_proto.net.deadline import logging_long_wait
from pserver_proto.net.tls_files import TLS
from pserver_proto.parsing import parse_path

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
        _check_count(shards)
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
        self._size = self._count = shards  # during a resize, `_count` has the new shards too
        self._resizing = threading.Lock()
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
        daemons = enumerate(self._shards)
        return ",".join(each.address for k, each in daemons if k % self._count < self._size)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._flags["records"] = records = tempfile.mkdtemp(prefix="pserver-")
            cleanup.callback(shutil.rmtree, records, ignore_errors=True)
            self._group, self._owner = ProcessGroup(), os.getpid()
            cleanup.callback(self._group.kill)
            cleanup.callback(self._stop_supervisor)
            self._shards, self._flags["shards"] = [], self._size
            self._run_daemons(self._size)
            self._cleanup = cleanup.pop_all()
        return self

    def resize(self, shards: int) -> None:
        """Change the number of shards while trainers run. If it fails, the job goes on at the old
        size. Clients follow by themselves, and an earlier `address` still leads to the job."""
        from trainer_client.cluster.resizing import resize

        _check_count(shards)
        with self._resizing:
            address = self.address
            layouts = FileLayouts(Path(str(self._flags["records"])), self._size)
            try:
                self._run_daemons(max(shards, self._size))
                listed = [] if self._backups else [shard.address for shard in self._shards]
                outcome = resize(address, shards, self._credentials(), listed)
            finally:
                self._size = layouts.abort(layouts.read().pending).shards
                self._run_daemons(self._size)
        if outcome.checkpoint_error:
            log.warning("the checkpoint after the resize has failed: %s", outcome.checkpoint_error)

    def _credentials(self) -> Credentials:
        """As its daemons have them."""
        names = "token", "token_file", "tls_ca", "tls_client_ca", "tls_cert", "tls_key"
        token, file, ca, client_ca, cert, key = (self._text_of(name) for name in names)
        tls = TLS(ca=ca or client_ca, cert=cert, key=key) if cert else None
        token = token or read_secret("PSERVER_TOKEN", parse_path(file) if file else None)
        return Credentials.for_client(token, tls)

    def _text_of(self, flag: str) -> str | None:
        return None if (value := self._flags.get(flag)) is None else str(value)

    def _run_daemons(self, count: int) -> None:
        """Start and stop daemons until there are those of so many shards."""
        if failure := self._stop_supervisor():
            raise PServerError(failure)
        earlier = {divmod(k, self._count): daemon for k, daemon in enumerate(self._shards)}
        self._count, numbers = count, range(count * (1 + self._backups))
        started = {k: self._start(k) for k in numbers if divmod(k, count) not in earlier}
        self._shards = [started.get(k) or earlier.pop(divmod(k, count)) for k in numbers]
        try:
            for number, daemon in started.items():
                with logging_long_wait(log, f"{self._label(number)} to start"):
                    daemon.wait_until_ready()
        finally:
            for daemon in earlier.values():  # they hold nothing
                daemon.process.kill()
                daemon.process.wait()
        if self._restarts:
            self._supervisor = Supervisor(self._shards, self._restart, self._say, self._label)

    def _stop_supervisor(self) -> str | None:
        return self._supervisor.stop() if self._supervisor else None

    def _label(self, number: int) -> str:
        letter = chr(ord("a") + number // self._count) if self._backups else ""
        return f"shard {number % self._count}{letter}"

    def _start(self, number: int, **flags: object) -> ShardProcess:
        assert self._group
        flags = self._flags | {"index": number % self._count} | flags
        return ShardProcess(self._group, flags, partial(self._report, self._label(number)))

    def _restart(self, number: int, address: str) -> ShardProcess:
        return self._start(number, listen=address, restore=UNSET)

    def _report(self, label: str, line: str) -> None:
        log.info("%s: %s", label, line)

    def _say(self, news: str) -> None:
        log.warning("%s", news)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._group is None or os.getpid() != self._owner:
            return
        failure = self._stop_supervisor()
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


def _check_count(shards: object) -> None:
    if not isinstance(shards, int) or not 1 <= shards <= MAX_SHARDS:
        raise InvalidArgumentError(
            f"shards must be a whole number from 1 to {MAX_SHARDS}, not {shards!r}"
        )
