"""Train the demo while a trainer or a shard is killed every few seconds, then check the books."""

import itertools
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file

from pserver.launch.processes import ProcessGroup
from tests.support.harness import ROOT, Cluster, shard_status, wait_for
from trainer_client import Client

SHARDS = TRAINERS = 2


class Trainers:
    def __init__(self, address, steps):
        self.group, self.lines = ProcessGroup(), []
        self._command = [
            sys.executable,
            ROOT / "examples/digits.py",
            f"--steps={steps}",
            "--pause=0.01",
        ]
        self._variables = {
            "PSERVER_ADDRESS": address,
            "WORLD_SIZE": str(TRAINERS),
            "OMP_NUM_THREADS": "1",
        }
        self.processes = [self.start(rank) for rank in range(TRAINERS)]

    def start(self, rank):
        variables = os.environ | self._variables | {"RANK": str(rank), "PYTHONUNBUFFERED": "1"}
        return self.group.start(
            self._command, variables, lambda line: self.lines.append(line or "")
        )

    def search(self, pattern, since=0):
        return [match[1] for line in self.lines[since:] if (match := re.search(pattern, line))]


def wreak(cluster, trainers, observer, *, steps, interval, rng):
    """Returns the losses that trainers were warned of, by shard, and the kills by kind."""
    losses, kills = [0] * SHARDS, Counter()
    for kind in itertools.cycle(["shard", "trainer", "shard"]):
        # Both trainers are at work again, so the survivor of the next blow can report on it.
        wait_for(
            lambda: (
                all(len(s.trainers) == TRAINERS for s in _statuses(cluster))
                or _version(observer) >= steps
            ),
            120,
        )
        time.sleep(interval * rng.uniform(0.5, 1.5))
        version, index, since = _version(observer), rng.randrange(2), len(trainers.lines)
        if version > steps - 100:
            break
        if kind == "trainer":
            trainers.processes[index].kill()
            trainers.processes[index].wait()
            wait_for(lambda: all(len(s.trainers) < TRAINERS for s in _statuses(cluster)))
            trainers.processes[index] = trainers.start(index)
            print(f"step {version}: killed trainer {index}; the other went on", flush=True)
        else:
            cluster.kill(index)
            cluster.restart(index)
            pattern = rf"shard {index} at .* lost (\d+) updates?,"
            lost = int(wait_for(lambda p=pattern, s=since: trainers.search(p, s), 120)[0])
            losses[index] += lost
            print(
                f"step {version}: killed shard {index}; it came back and lost {lost} updates",
                flush=True,
            )
        kills[kind] += 1
    return losses, kills


def _statuses(cluster):
    return [shard_status(shard.address) for shard in cluster.shards]


def _version(observer):
    return observer.get_params([]).version


def run(seed, *, steps, interval):
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(SHARDS, device="cpu", checkpoint_dir=folder, checkpoint_every=interval) as cluster,
        Client(cluster.address) as observer,
    ):
        trainers = Trainers(cluster.address, steps)
        try:
            observer.get_params([], newer_than=0)
            rng = random.Random(seed)
            losses, kills = wreak(
                cluster, trainers, observer, steps=steps, interval=interval, rng=rng
            )
            assert kills["shard"] and kills["trainer"], (
                f"training ended after {kills['shard']} kills of a shard and {kills['trainer']} of "
                "a trainer, but one of each is needed: raise --steps or lower --interval"
            )
            assert [process.wait(120) for process in trainers.processes] == [0, 0], trainers.lines
        finally:
            trainers.group.kill()
        rounds, checkpoint = _version(observer), Path(folder, observer.save_checkpoint("end"))
        for index, lost in enumerate(losses):
            tensors = load_file(next(checkpoint.glob(f"shard-{index}-*")))
            counts = {int(n) for name, t in tensors.items() if name.startswith("step/") for n in t}
            print(f"shard {index}: {rounds} rounds, {lost} reported lost, update counts {counts}")
            assert counts == {rounds - lost}
    accuracy = min(map(float, trainers.search(r"final held-out accuracy ([\d.]+)%")))
    print(f"held-out accuracy {accuracy}%")
    assert accuracy >= 95
