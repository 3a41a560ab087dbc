"""One `pserver serve` as a child process."""

import collections
import os
import sys
import threading
import time
from collections.abc import Callable

from pserver.flags import flag_name
from pserver.launch.processes import ProcessGroup
from pserver_proto.errors import DeadlineError, PServerError

_START_SECONDS = 600.0  # restoring a large checkpoint takes time
UNSET = object()  # for a flag that must not come from its variable either
_READY = " is listening on "
# These flags describe one daemon, so a cluster's shards must not inherit their variables.
_OWN_FLAGS = ("etcd", "advertise", "lane_port", "metrics_port", "exit_when_done", "backups")
_OWN_VARIABLES = {f"PSERVER_{name.upper()}" for name in (*_OWN_FLAGS, "records")}


class ShardProcess:
    """A flag of None is left to its variable."""

    def __init__(
        self, group: ProcessGroup, flags: dict[str, object], on_line: Callable[[str], None]
    ) -> None:
        self.address = ""
        self.ready_at: float | None = None
        self.output: collections.deque[str] = collections.deque(maxlen=1000)
        self._on_line = on_line
        self._settled = threading.Event()
        # -P keeps the user's own modules, in the working folder, from shadowing any of ours.
        command = [sys.executable, "-P", "-m", "pserver", "serve"]
        environment = {k: v for k, v in os.environ.items() if k not in _OWN_VARIABLES}
        for name, value in flags.items():
            if name == "token" and value is not None:  # every user can read a command line
                environment |= {"PSERVER_TOKEN": str(value), "PSERVER_TOKEN_FILE": ""}
            elif name == "records":  # which a daemon of release 0.1.0 then ignores
                environment["PSERVER_RECORDS"] = str(value)
            elif value is UNSET:
                environment.pop(f"PSERVER_{name.upper()}", None)
            elif value is not None:
                command.append(f"{flag_name(name)}={value}")
        self.process = group.start(command, environment, self._read)

    @property
    def is_ready(self) -> bool:
        """Whether it has come to serve, also if it has ended since."""
        return self.ready_at is not None

    def _read(self, line: str | None) -> None:
        if line is None:
            self._settled.set()
            return
        self.output.append(line)
        self._on_line(line)
        if not self.is_ready and _READY in line:
            self.address, self.ready_at = line.rpartition(_READY)[2], time.monotonic()
            self._settled.set()

    def wait_until_ready(self) -> None:
        if not self._settled.wait(_START_SECONDS):
            raise DeadlineError(f"a shard did not start within {_START_SECONDS:.0f} s")
        if not self.is_ready:
            raise PServerError("a shard failed to start: " + "\n".join(list(self.output)[-20:]))
