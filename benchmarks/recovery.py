"""How long training stands still when a trainer or a shard fails, and during a checkpoint."""

import signal
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pserver_optimizers import Adam, Sum
from tests.support.harness import Cluster, join
from tests.support.remote import Remote
from trainer_client import Client, PServerWarning

START, ONE = {"n": np.zeros(300_000, np.int64)}, {"n": np.ones(300_000, np.int64)}


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def after_losing_a_trainer(number):
    with Cluster(2, device="cpu") as cluster, Client(cluster.address) as ps:
        join(ps, START, Sum())
        victim = Remote(cluster.address)
        try:
            victim.call(join, {})
            victim.signal(number)
            return timed(ps.step, ONE)
        finally:
            victim.kill()


def after_a_shard_is_back(outage):
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(2, device="cpu", checkpoint_dir=folder) as cluster,
        Client(cluster.address) as ps,
        ThreadPoolExecutor() as pool,
    ):
        join(ps, START, Sum()).step(ONE)
        cluster.kill(1)
        stepping = pool.submit(ps.step, ONE)
        time.sleep(outage)
        cluster.restart(1)
        return timed(stepping.result)


def checkpoint_pause():
    """The longest step during a save, and a plain copy of as many bytes."""
    weights = np.ones(64 << 20, np.float32)
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(1, device="cpu", checkpoint_dir=folder) as cluster,
        Client(cluster.address) as ps,
        ThreadPoolExecutor() as pool,
    ):
        join(ps, {"w": weights, "b": np.zeros(1)}, Adam()).send_grads({"w": weights})
        saving, steps = pool.submit(ps.save_checkpoint), []
        while not saving.done():
            steps.append(timed(ps.send_grads, {"b": [1.0]}))
        saving.result()
    source = np.ones(3 * weights.size, np.float32)
    return max(steps), timed(np.copyto, source * 0, source)


def main():
    warnings.simplefilter("ignore", PServerWarning)
    print("| after | the next step ends within, s | target |\n|---|---|---|")
    for what, measure, repeats, target in [
        ("a trainer is killed", lambda: after_losing_a_trainer(signal.SIGKILL), 5, "1"),
        ("a trainer freezes", lambda: after_losing_a_trainer(signal.SIGSTOP), 2, "the lease, 10"),
        ("a shard is back from 1 s away", lambda: after_a_shard_is_back(1), 3, "3"),
        ("a shard is back from 60 s away", lambda: after_a_shard_is_back(60), 1, "3"),
    ]:
        print(f"| {what} | {max(measure() for _ in range(repeats)):.2f} | {target} |", flush=True)
    pause, copy = map(statistics.median, zip(*(checkpoint_pause() for _ in range(3)), strict=True))
    print(f"\nSaving 768 MiB pauses training for {pause:.3f} s; a copy takes {copy:.3f} s.")


if __name__ == "__main__":
    main()
