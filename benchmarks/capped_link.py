"""A step of 64 MiB over a link that is capped at 1 Gbit/s each way, with and without compression.

The shard runs in this program's own network namespace, and the trainer in a second one.
"""

import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

from benchmarks.steps import contenders
from benchmarks.steps.turns import Contender, race
from benchmarks.steps.workloads import WORKLOADS

WORKLOAD = "big, capped"
SHARD, TRAINER = "10.99.0.1", "10.99.0.2"
CAP = "root tbf rate 1gbit burst 256kb latency 10ms"
REPEATS = 2


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def far_host():
    """Yields the words that run a command at the link's other end."""
    with running(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE) as host:
        host.stdout.readline()
        there = ["nsenter", f"--target={host.pid}", "--net"]
        subprocess.run(f"ip link add near type veth peer far netns {host.pid}".split(), check=True)
        for prefix, device, address in (([], "near", SHARD), (there, "far", TRAINER)):
            for command in (
                f"ip address add {address}/24 dev {device}",
                f"ip link set {device} up",
                f"tc qdisc add dev {device} {CAP}",
            ):
                subprocess.run(prefix + command.split(), check=True)
        yield there


def one_direction(there):
    """Seconds for a bare socket to move one step's gradient."""
    size = 4 * WORKLOADS[WORKLOAD].size
    sender = (
        f"import socket; socket.create_connection(('{SHARD}', 7000)).sendall(bytes({3 * size}))"
    )
    with (
        socket.create_server((SHARD, 7000)) as server,
        running([*there, sys.executable, "-c", sender]),
    ):
        connection, buffer, marks = server.accept()[0], bytearray(size), []
        with connection:
            for _ in range(3):
                connection.recv_into(buffer, size, socket.MSG_WAITALL)
                marks.append(time.perf_counter())
    return (marks[2] - marks[0]) / 2


def step(there, compression):
    token = {"PSERVER_TOKEN": secrets.token_hex(16)}
    serve = [sys.executable, "-m", "pserver", "serve", f"--listen={SHARD}", "--device=cpu"]
    with running(serve, env=os.environ | token, stderr=subprocess.DEVNULL) as shard:
        shard.stdout.readline()
        command = [*there, *contenders.module("ours"), WORKLOAD, "auto"]
        command += [compression] if compression else []
        variables = token | {"PSERVER_ADDRESS": SHARD, "RANK": "0", "WORLD_SIZE": "1"}
        field = {"ours": Contender([(command, variables)], trainers=1)}
        return statistics.median(race(field, WORKLOADS[WORKLOAD].turns)["ours"])


def main():
    contenders.isolate()
    with far_host() as there:
        passes = [
            [one_direction(there), *(step(there, kind) for kind in (None, "float16", "bfloat16"))]
            for _ in range(REPEATS)
        ]
    bare, plain, *compressed = map(statistics.median, zip(*passes, strict=True))
    print("| | ms | ratio | target |\n|---|---|---|---|")
    print(f"| a bare socket, one direction | {1000 * bare:.0f} | | |")
    print(f"| a step | {1000 * plain:.0f} | {plain / bare:.2f} of that | at most 1.15 |")
    for kind, seconds in zip(("float16", "bfloat16"), compressed, strict=True):
        print(f"| with {kind} | {1000 * seconds:.0f} | {plain / seconds:.2f} times as fast | 1.9 |")


if __name__ == "__main__":
    main()
