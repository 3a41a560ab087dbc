"""Starting a cluster's dead daemons again, each at its old address."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable

from pserver.launch.daemons import ShardProcess

_POLL_SECONDS = 0.02
_STEADY_SECONDS = 30.0  # a daemon that has served so long has its earlier deaths forgiven
# Someone may be ending daemons on purpose, so that counts for less than a failure.
_STRIKES_OF_A_SIGNAL, _STRIKES_OF_A_FAILURE, _MOST_STRIKES = 1, 4, 20


class Supervisor:
    """A thread replaces the items of `daemons`. If one keeps dying, it stops all the others."""

    def __init__(
        self,
        daemons: list[ShardProcess],
        start: Callable[[int, str], ShardProcess],
        say: Callable[[str], None],
        label: Callable[[int], str],
    ) -> None:
        self.failure: str | None = None
        self._daemons, self._start, self._say, self._label = daemons, start, say, label
        self._strikes: Counter[int] = Counter()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pserver-supervisor", daemon=True)
        self._thread.start()

    def stop(self) -> str | None:
        """Returns `failure`."""
        self._stopped.set()
        self._thread.join()
        return self.failure

    def _run(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            for number, daemon in enumerate(self._daemons):
                if (status := daemon.process.poll()) is not None and not self._replace(
                    number, status
                ):
                    for other in self._daemons:
                        other.process.terminate()
                    return

    def _replace(self, number: int, status: int) -> bool:
        dead, label = self._daemons[number], self._label(number)
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        if dead.ready_at and time.monotonic() - dead.ready_at > _STEADY_SECONDS:
            self._strikes[number] = 0
        was_ended = dead.is_ready and status in (0, -signal.SIGKILL)
        self._strikes[number] += _STRIKES_OF_A_SIGNAL if was_ended else _STRIKES_OF_A_FAILURE
        if self._strikes[number] >= _MOST_STRIKES:
            words = f", after the line: {dead.output[-1]}" if dead.output else ""
            self.failure = f"{label} keeps dying, so the job ends. It last ended {how}{words}"
            self._say(self.failure)
            return False
        self._say(f"{label} has ended {how}, and is started again")
        successor = self._start(number, dead.address)
        successor.address, self._daemons[number] = dead.address, successor
        return True
