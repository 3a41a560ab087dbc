"""Child processes that cannot outlive the process that started them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

# The watchdog leads the process group, and kills it once its parent is gone, however that happened.
_WATCHDOG = """
import os, signal, sys, time
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
while os.getppid() == int(sys.argv[1]):
    time.sleep(0.1)
os.killpg(0, signal.SIGKILL)
"""


class ProcessGroup:
    """Processes that are killed together, with their own children, such as data loaders."""

    def __init__(self) -> None:
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_line: Callable[[str | None], None],
    ) -> subprocess.Popen[bytes]:
        """`on_line` gets each line of output, then None, from a thread of its own."""
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=self._watchdog.pid,
        )
        reader = threading.Thread(target=_read_lines, args=(process, on_line), daemon=True)
        reader.start()
        self._members.append((process, reader))
        return process

    def kill(self) -> None:
        """End every process, and pass on the last of their output."""
        if self._watchdog.returncode is None:  # once it is reaped, its pid may be reused
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.wait()
        for process, reader in self._members:
            process.kill()
            process.wait()
            reader.join(timeout=2)


def _read_lines(process: subprocess.Popen[bytes], on_line: Callable[[str | None], None]) -> None:
    assert process.stdout
    # Universal newlines let a progress bar's carriage returns through as lines.
    with process.stdout, open(process.stdout.fileno(), errors="replace", closefd=False) as lines:
        for line in lines:
            on_line(line.rstrip("\n"))
    on_line(None)
