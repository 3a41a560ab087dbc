"""Contenders take short turns, so that a machine whose speed drifts treats them all alike.

Between its turns a contender's processes are frozen, since some poll even when they are idle.
"""

import os
import signal
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress

import psutil

_SECONDS = struct.Struct("d")
_PATIENCE = 90  # seconds


def take_turns(workload, step, prepare=lambda index: None):
    """In a trainer: run `prepare(index)` and `step(index)` through the workload, and time `step`.

    It returns when all contenders are through, so that checking disturbs nobody.
    """
    indices = iter(range(workload.total_steps))

    def run(count):
        seconds = 0
        for _ in range(count):
            prepare(index := next(indices))
            started = time.perf_counter()
            step(index)
            seconds += time.perf_counter() - started
        return seconds

    def report(seconds):
        referee.sendall(_SECONDS.pack(seconds))
        if not referee.recv(1):
            raise SystemExit("the benchmark has ended")

    with socket.socket(socket.AF_UNIX) as referee:
        referee.connect(os.environ["BENCHMARK_REFEREE"])
        report(0)
        for _ in range(workload.turns):
            report(run(workload.warm_up))
            report(run(workload.steps) / workload.steps)


class Contender:
    """Starts (command, environment) pairs, of which `trainers` processes call `take_turns`."""

    def __init__(self, commands, trainers):
        self._commands, self._trainer_count = commands, trainers
        self._processes, self._family = [], []

    def __enter__(self):
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            self._log = stack.enter_context(open(f"{folder}/log", "a+"))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(f"{folder}/referee")
            listener.listen()
            stack.callback(self._kill)
            for command, variables in self._commands:
                variables = os.environ | variables | {"BENCHMARK_REFEREE": f"{folder}/referee"}
                self._processes.append(
                    psutil.Popen(command, env=variables, stdout=self._log, stderr=subprocess.STDOUT)
                )
            self._trainers = [
                stack.enter_context(self._await(listener, listener.accept)[0])
                for _ in range(self._trainer_count)
            ]
            self._reports()
            self._family = [
                member
                for process in self._processes
                for member in (process, *process.children(recursive=True))
            ]
            self._signal(signal.SIGSTOP)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def turn(self):
        """The slowest trainer's mean time for a step, in seconds."""
        self._signal(signal.SIGCONT)
        for _ in ("warm-up", "timed"):
            self._release()
            seconds = max(self._reports())
        self._signal(signal.SIGSTOP)
        return seconds

    def finish(self):
        """Let the trainers check their weights. Raises if any process fails."""
        self._signal(signal.SIGCONT)
        self._release()
        if any(process.wait(_PATIENCE) for process in self._processes):
            raise self._failure()

    def _release(self):
        for trainer in self._trainers:
            with suppress(ConnectionError):  # what comes next reports it, with the log
                trainer.sendall(b"\1")

    def _reports(self):
        reports = [self._await(each, each.recv, _SECONDS.size) for each in self._trainers]
        if not all(reports):
            raise self._failure()
        return [_SECONDS.unpack(report)[0] for report in reports]

    def _await(self, connection, call, *arguments):
        connection.settimeout(1)
        for _ in range(_PATIENCE):
            with suppress(TimeoutError, ConnectionError):
                return call(*arguments)
            if any(process.poll() for process in self._processes):
                break
        raise self._failure()

    def _failure(self):
        time.sleep(1)  # for the traceback to arrive
        self._log.seek(0)
        return RuntimeError(f"{self._commands[0][0]} failed:\n{self._log.read()}")

    def _signal(self, number):
        for process in self._family or self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _kill(self):
        self._signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()


def race(contenders, turns, conditions=nullcontext):
    """Takes a dict of Contenders. Returns, under the same keys, each one's time in every turn.

    The turns run inside `conditions()`, and starting and finishing outside.
    """
    times = {name: [] for name in contenders}
    with ExitStack() as stack:
        for contender in contenders.values():
            stack.enter_context(contender)
        with conditions():
            for _ in range(turns):
                for name, contender in contenders.items():
                    times[name].append(contender.turn())
        for contender in contenders.values():
            contender.finish()
    return times
