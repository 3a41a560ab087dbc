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

from benchmarks.link import capped, running, two_hosts
from benchmarks.steps import contenders
from benchmarks.steps.turns import Contender, race
from benchmarks.steps.workloads import WORKLOADS

WORKLOAD = "big, capped"
REPEATS = 2


def one_direction(near, far):
    """Seconds for a bare socket to move one step's gradient."""
    size, address = 4 * WORKLOADS[WORKLOAD].size, (near.address, 7000)
    sender = f"import socket; socket.create_connection({address}).sendall(bytes({3 * size}))"
    with (
        socket.create_server(address) as server,
        running([*far.enter, sys.executable, "-c", sender]),
    ):
        connection, buffer, marks = server.accept()[0], bytearray(size), []
        with connection:
            for _ in range(3):
                connection.recv_into(buffer, size, socket.MSG_WAITALL)
                marks.append(time.perf_counter())
    return (marks[2] - marks[0]) / 2


def step(near, far, compression):
    token = {"PSERVER_TOKEN": secrets.token_hex(16)}
    serve = [sys.executable, "-m", "pserver", "serve", f"--listen={near.address}", "--device=cpu"]
    with running(serve, env=os.environ | token, stderr=subprocess.DEVNULL) as shard:
        shard.stdout.readline()
        command = [*far.enter, *contenders.module("ours"), WORKLOAD, "auto"]
        command += [compression] if compression else []
        variables = token | {"PSERVER_ADDRESS": near.address, "RANK": "0", "WORLD_SIZE": "1"}
        field = {"ours": Contender([(command, variables)], trainers=1)}
        return statistics.median(race(field, WORKLOADS[WORKLOAD].turns)["ours"])


def main():
    contenders.isolate()
    with two_hosts() as (near, far), capped([near, far], "1gbit"):
        passes = [
            [
                one_direction(near, far),
                *(step(near, far, kind) for kind in (None, "float16", "bfloat16")),
            ]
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
