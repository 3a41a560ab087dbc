"""A shard's resident memory: against what it stores, and over many steps and trainers."""

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np

from pserver_optimizers import Adam
from tests.support.harness import Cluster, in_threads, join
from trainer_client import Client


def resident(cluster, field="VmRSS"):
    """In MiB. VmHWM is the peak."""
    status = Path(f"/proc/{cluster.shards[0].process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def reset_peak(cluster):
    Path(f"/proc/{cluster.shards[0].process.pid}/clear_refs").write_text("5")


def train(cluster, params, *, steps, trainers, transport="auto"):
    def one(_):
        with Client(cluster.address, transport=transport) as ps:
            out = join(ps, params, Adam(), trainers=trainers).get_params()
            for _ in range(steps):
                ps.step(params, out=out)

    in_threads(one, trainers)


def main():
    print("| | MiB | bound |\n|---|---|---|")
    small = {"w": np.ones(300_000, np.float32)}
    with Cluster(1, device="cpu") as cluster:
        train(cluster, {"w": np.ones(1, np.float32)}, steps=1, trainers=1)
        empty = resident(cluster)
        print(f"| a shard with one value | {empty:.0f} | |")

    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(1, device="cpu", checkpoint_dir=folder) as cluster,
    ):
        train(cluster, {"w": np.ones(64 << 20, np.float32)}, steps=1, trainers=1)
        for what, action, bound in [
            (
                "training with 2 trainers",
                lambda: train(cluster, {"w": np.ones(64 << 20, "f4")}, steps=3, trainers=2),
                768 + 256 + 8,
            ),
            ("saving", lambda: _save(cluster), 2 * 768 + 256 + 8),
        ]:
            reset_peak(cluster)
            action()
            peak = resident(cluster, "VmHWM") - empty
            print(f"| peak above that, 256 MiB under Adam, {what} | {peak:.0f} | {bound} |")

    with Cluster(1, device="cpu") as cluster:

        def come_and_go(count, *transports):
            for transport in itertools.islice(itertools.cycle(transports), count):
                train(cluster, small, steps=1, trainers=1, transport=transport)

        train(cluster, small, steps=500, trainers=2)
        for what, action in [
            ("10,000 steps", lambda: train(cluster, small, steps=10_000, trainers=2)),
            (
                "1,000 trainers that come and go on direct lanes",
                lambda: come_and_go(1000, "shm", "tcp"),
            ),
            ("the first 300 that use gRPC", lambda: come_and_go(300, "grpc")),
            ("1,000 more that use gRPC", lambda: come_and_go(1000, "grpc")),
        ]:
            before = resident(cluster)
            action()
            print(f"| growth over {what} | {resident(cluster) - before:.1f} | |")


def _save(cluster):
    with Client(cluster.address) as ps:
        ps.save_checkpoint()


if __name__ == "__main__":
    main()
