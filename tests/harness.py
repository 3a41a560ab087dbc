"""What many tests share: clusters whose shards can be killed, and trainers in threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pserver import LocalCluster

ROOT = Path(__file__).parent.parent
TRANSPORTS = ("shm", "tcp", "grpc")


class Cluster(LocalCluster):
    """A LocalCluster with its daemons within reach."""

    @property
    def shards(self):
        return self._shards

    def kill(self, index):
        self._shards[index].process.kill()
        self._shards[index].process.wait()

    def restart(self, index, **flags):
        """Start a dead shard again, at its old address."""
        self._shards[index] = self._start(index, listen=self._shards[index].address, **flags)
        self._shards[index].wait_until_ready()

    def log(self, index):
        return "\n".join(self._shards[index].output)


def wait_for(condition, timeout=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come to hold in {timeout} s"
        time.sleep(0.01)
    return value


def in_threads(function, count):
    """[function(0), function(1), ...], all running at once."""
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def join(client, params, optimizer=None, **options):
    """Join the job, and initialise it if elected. `optimizer` may be a dict by name."""
    if client.begin_init_params(**options):
        for name, value in params.items():
            chosen = optimizer.get(name) if isinstance(optimizer, dict) else optimizer
            client.init_param(name, value, chosen)
        client.finish_init_params()
    return client


def random_arrays(shapes, seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}
