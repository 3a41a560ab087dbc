"""`pserver run`: shards and trainers on this machine, with labelled output."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pserver.launch import torchrun
from pserver.launch.cluster import LocalCluster
from pserver.launch.processes import ProcessGroup
from pserver_proto.errors import InvalidArgumentError, PServerError
from pserver_proto.machine.launchers import no_cpu_process_group
from pserver_proto.machine.resources import usable_cores
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.status_pb2 import ShardStatus, StatusRequest

_POLL_SECONDS = 0.02
_STATUS_SECONDS = 0.5  # between questions to a shard
_IN_TRANSIT_SECONDS = 1.0  # for the last heartbeat of a trainer that has ended
_GRACE_SECONDS = 10.0  # for trainers to end by themselves after a signal
_output_lock = threading.Lock()


def _say(label: str, line: str | None) -> None:
    if line is not None:
        with _output_lock, contextlib.suppress(BrokenPipeError):
            print(f"[{label}] {line}", flush=True)


class _LabelledCluster(LocalCluster):
    def __init__(self, shards: int, **flags: Any) -> None:
        super().__init__(shards, **flags)
        self._restarts |= bool(flags["checkpoint_dir"])

    def _report(self, label: str, line: str) -> None:
        _say(label, line)

    def _say(self, news: str) -> None:
        _say("pserver", news)

    def has_failed(self) -> bool:
        """It says why."""
        if self._supervisor:
            return bool(self._supervisor.failure)
        for index, shard in enumerate(self._shards):
            if shard.process.poll() is not None:
                self._say(f"shard {index} has died, so the job ends; --backups 1 would save it")
                return True
        return False

    def _status(self) -> ShardStatus | None:
        """Shard 0's."""
        credentials = Credentials.for_client(None, None)
        for daemon in self._shards[:: self._count]:
            with (
                contextlib.suppress(PServerError),
                contextlib.closing(Channel(parse_address(daemon.address), credentials)) as channel,
            ):
                status: ShardStatus = channel.call("Status", StatusRequest(), 1.0)
                if not status.protection.primary:
                    return status
        return None

    def is_unused(self) -> bool:
        """Whether no trainer has joined yet."""
        status = self._status()
        return status is not None and not status.trainers and not status.sent_bytes

    def waits_beyond(self, trainers: int, since: float) -> bool:
        """Whether the first round needs more than the `trainers` that still run, which have joined.

        A shard lists a dead trainer for a while, so only those count that it has heard from after
        `since`, a time.monotonic(). A process may hold several clients, which share its name.
        """
        seconds = time.monotonic() - since
        if (status := self._status()) is None:
            return False
        short = any(whom.endswith(" to join") for whom in status.waiting_for)
        alive = {each.name for each in status.trainers if each.seconds_since_seen < seconds}
        return short and len(alive) == trainers


class _Trainer:
    def __init__(
        self, group: ProcessGroup, command: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self._label = f"trainer {environment['RANK']}"
        self.lacks_variables = False
        self.process = group.start(command, environment, self._report)

    def _report(self, line: str | None) -> None:
        _say(self._label, line)
        self.lacks_variables |= torchrun.is_missed(line or "")


def run(
    command: Sequence[str],
    *,
    shards: int,
    trainers: int,
    flags: dict[str, Any],
    as_torchrun: bool = False,
) -> int:
    """Returns 0, or the status of the first trainer that failed. The others go on without it."""
    command = _resolve(command)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _LabelledCluster(shards, **flags) as cluster:
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        group = ProcessGroup()
        try:
            plain = [no_cpu_process_group(os.environ)] * trainers
            extras = torchrun.variables(trainers) if as_torchrun else plain
            started = [
                _Trainer(group, command, _environment(cluster.address, rank, trainers) | extra)
                for rank, extra in enumerate(extras)
            ]
            running = {rank: trainer.process for rank, trainer in enumerate(started)}
            status = _supervise(running, cluster, signals, has_group=as_torchrun)
        finally:
            group.kill()
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if status and not as_torchrun and any(trainer.lacks_variables for trainer in started):
        _say("pserver", torchrun.ADVICE)
    return status


def _resolve(command: Sequence[str]) -> list[str]:
    program = command[0]
    if not program.endswith(".py") and shutil.which(program):
        return list(command)
    if not os.path.exists(program):
        raise InvalidArgumentError(f"{program} is neither a Python script nor a program")
    return [sys.executable, *command]


def _environment(address: str, rank: int, trainers: int) -> dict[str, str]:
    # By default, each trainer's BLAS would start a thread for every core.
    threads = max(1, usable_cores() // trainers)
    return {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "PSERVER_ADDRESS": address,
        "RANK": str(rank),
        "WORLD_SIZE": str(trainers),
    }


def _supervise(
    running: dict[int, subprocess.Popen[bytes]],
    cluster: _LabelledCluster,
    signals: list[int],
    *,
    has_group: bool,
) -> int:
    """`has_group` says that trainers may wait in a process group before they join."""
    status, last_heartbeat, next_question = 0, math.inf, math.inf
    while running and not signals:
        time.sleep(_POLL_SECONDS)
        for rank, process in list(running.items()):
            if (code := process.poll()) is not None:
                del running[rank]
                last_heartbeat = next_question = time.monotonic() + _IN_TRANSIT_SECONDS
                if code:
                    _say("pserver", f"trainer {rank} ended with status {code}")
                    status = status or (code if code > 0 else 128 - code)
        if cluster.has_failed():
            return status or 1
        if running and time.monotonic() > next_question:
            stuck = has_group and status and cluster.is_unused()
            if stuck or cluster.waits_beyond(len(running), since=last_heartbeat):
                _say("pserver", "a trainer ended before it joined, so the first round cannot start")
                return status or 1
            next_question = time.monotonic() + _STATUS_SECONDS
    if not signals:
        return status
    for process in running.values():
        process.send_signal(signals[0])
    deadline = time.monotonic() + _GRACE_SECONDS
    while len(signals) == 1 and time.monotonic() < deadline:
        if all(process.poll() is not None for process in running.values()):
            break
        time.sleep(_POLL_SECONDS)
    return 128 + signals[0]
