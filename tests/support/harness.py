"""What many tests share: clusters whose shards can be killed, and trainers in threads."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from pserver import LocalCluster
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import LeaveRequest
from pserver_proto.status_pb2 import StatusRequest

ROOT = Path(__file__).parents[2]
HAS_SHM = hasattr(os, "memfd_create")
SHM = "shm" if HAS_SHM else "auto"  # which then takes TCP
HAS_RDMA = any(Path("/sys/class/infiniband").glob("*"))
# $PSERVER_TEST_TRANSPORT, such as rdma, takes the place of TCP in the tests that transports share.
TRANSPORTS = (SHM, os.environ.get("PSERVER_TEST_TRANSPORT", "tcp"), "grpc")
_reserved = []


def reserve_port(port=0):
    """Until this process ends, only a server that asks for the loopback port by number gets it."""
    holder = socket.socket()
    _reserved.append(holder)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", port))
    return holder.getsockname()[1]


def freeze(process):
    """Returns once all threads of this child process have stopped."""
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


class Cluster(LocalCluster):
    """A LocalCluster with its daemons within reach."""

    def __init__(self, *arguments, restarts=False, **flags):
        super().__init__(*arguments, **flags)
        self._restarts |= restarts

    @property
    def shards(self):
        return self._shards

    def kill(self, index):
        self._shards[index].process.kill()
        self._shards[index].process.wait()
        with suppress(OSError):  # or another test's server might take it before `restart`
            reserve_port(parse_address(self._shards[index].address).port)

    def stop_at_once(self):
        """Kill all daemons, and start none again."""
        self._cleanup.close()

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
    """Not in a ThreadPoolExecutor: a DataLoader's worker that is forked there exits with 1."""
    futures = [Future() for _ in range(count)]

    def run(number):
        try:
            futures[number].set_result(function(number))
        except BaseException as error:
            futures[number].set_exception(error)

    threads = [threading.Thread(target=run, args=[number]) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [future.result() for future in futures]


def join(client, params, optimizer=None, **options):
    """Join the job, and initialise it if elected. `optimizer` may be a dict by name."""
    if client.begin_init_params(**options):
        for name, value in params.items():
            chosen = optimizer.get(name) if isinstance(optimizer, dict) else optimizer
            client.init_param(name, value, chosen)
        client.finish_init_params()
    return client


def evict(client):
    """Have every shard drop this trainer, as when its lease runs out."""
    for link in client._shards.links:
        link.channel.call("Leave", LeaveRequest(trainer=client._trainer._identity), 10)


def random_arrays(shapes, seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def shard_status(address):
    """One shard's own report, as a protobuf message."""
    with closing(Channel(parse_address(address), Credentials())) as channel:
        return channel.call("Status", StatusRequest(), 10)


def reference_adam(params, gradients_by_step, lr):
    """Textbook Adam in float64. A parameter that a step leaves out does not move."""
    weights = {name: np.array(value, np.float64) for name, value in params.items()}
    state = {name: [0, 0.0, 0.0] for name in params}
    for gradients in gradients_by_step:
        for name, gradient in gradients.items():
            t, m, v = state[name]
            gradient = np.asarray(gradient, np.float64)
            t, m, v = t + 1, 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            weights[name] -= lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            state[name] = [t, m, v]
    return weights
