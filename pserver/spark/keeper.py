"""An executor's side of a shard: a process that keeps it alive for as long as the driver wants.

A short task calls the driver, and hands that connection, the lifeline, to a keeper. So a shard
holds no task slot, and it cannot outlive the driver. A lifeline carries lines of text:

    task:    a ticket, which is also the task's result
    driver:  the shard's flags and token as JSON, then nothing; hanging up stops the shard
    keeper:  "log LINE" for the shard's output, "ready ADDRESS", and at last "exit STATUS"
"""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import threading

from pserver.launch.daemons import ShardProcess
from pserver.launch.processes import ProcessGroup
from pserver_proto.errors import PServerError
from pserver_proto.net.addresses import Address

TICKET_BYTES = 32
STOP_SECONDS = 600.0  # writing the last checkpoint takes time
_CONNECT_SECONDS = 30.0
# A machine that fails closes no connection. TCP keepalive detects that within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}


def hold_open(lifeline: socket.socket) -> None:
    """Let reads wait with no timeout, but fail once the other machine stops answering."""
    lifeline.settimeout(None)
    lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            lifeline.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def launch(driver: Address) -> bytes:
    """Start a keeper from within a task, and return its ticket."""
    ticket = secrets.token_hex(TICKET_BYTES // 2).encode()
    try:
        lifeline = socket.create_connection(driver, _CONNECT_SECONDS)
    except OSError as error:
        raise PServerError(f"this executor cannot reach the driver at {driver}: {error}") from None
    with lifeline:
        lifeline.sendall(ticket)
        hold_open(lifeline)
        # The keeper stays in the process group of Spark's workers, so it ends with the executor.
        command = [sys.executable, "-P", "-c", f"import {__name__} as keeper; keeper.main()"]
        process = subprocess.Popen(command, stdin=lifeline.fileno(), stdout=subprocess.DEVNULL)
    threading.Thread(target=process.wait, daemon=True).start()  # Spark reuses this worker
    return ticket


def main() -> None:
    lifeline = socket.socket(fileno=sys.stdin.fileno())
    try:
        flags = json.loads(lifeline.makefile("rb").readline())
    except (OSError, ValueError):  # the driver has gone, or took another attempt of the task
        return
    lock = threading.Lock()

    def say(kind: str, text: object) -> None:
        with lock, contextlib.suppress(OSError):
            lifeline.sendall(f"{kind} {text}\n".encode())

    # Listen on the local address that reaches the driver, since that is on the cluster's network.
    flags["listen"] = Address(lifeline.getsockname()[0], 0)
    group = ProcessGroup()
    try:
        shard = ShardProcess(group, flags, lambda line: say("log", line))
        threading.Thread(target=_stop_on_hang_up, args=(lifeline, shard), daemon=True).start()
        with contextlib.suppress(PServerError):  # the driver has the output, and the status follows
            shard.wait_until_ready()
            say("ready", shard.address)
            shard.process.wait()
    finally:
        group.kill()
    say("exit", shard.process.returncode)


def _stop_on_hang_up(lifeline: socket.socket, shard: ShardProcess) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    shard.process.terminate()
    try:
        shard.process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        shard.process.kill()
