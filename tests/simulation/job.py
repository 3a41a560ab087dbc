"""A job of real daemons and clients in a World, and a record of what its trainers saw.

Each shard holds one "count", under Sum, and one "mean", under SGD. A push's gradient is 0 except at
the push's own number, so the weights show what became of every push. With overlap, each mean has a
"twin" in its slab, which gets the same gradients at another time of backward.
"""

import itertools
import random
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pserver.daemon import serve
from pserver.flags import Settings
from pserver_optimizers import SGD, Sum
from pserver_proto.errors import StateError
from pserver_proto.model.placement import shard_of
from pserver_proto.net.addresses import Address
from tests.simulation.scheduler import Signal, sleep, wait
from tests.simulation.world import World
from trainer_client import Client, adapters
from trainer_client.operations.forecast import Forecast

LEASE = 1.5
SIZE = 160  # one value for each push, and the last for the initialiser's number
MOVE = 127 / 128  # of a mean by one push alone, which int8 carries exactly
_KINDS = {"count": (np.int64, Sum(), 1), "mean": (np.float64, SGD(lr=1.0), -MOVE)}
_TIMEOUT = 30
_TRAITS = {
    "size": [1, 2, 3],  # shards
    "quorum": [1, 2, 3, 4],  # trainers at the start
    "staleness": [0, 1, 2],
    "sparsity": [0, 0.4],  # the chance that a push leaves a parameter out
    "transport": ["auto", "grpc"],  # "auto" comes to TCP, since no two processes share a host
    "preemption": [0, 0.02, 0.1],
    "loss": [0, 0.01, 0.04],
    "delay": [0, 0.02],
    "checkpoint_every": [0, 0, 0.3],
}


@dataclass(eq=False)
class Push:
    number: int
    trainer: "Trainer"
    joined: float  # when its trainer last joined
    round: int | None  # None in an async job
    weight: int
    names: list[str] = field(repr=False)
    began: float
    ended: float | None = None  # None if its trainer died first
    acknowledged: bool = False
    pulled: dict | None = field(default=None, repr=False)
    warnings: list = field(default_factory=list)


class Promise(NamedTuple):
    """This checkpoint should hold every push that was acknowledged when it was `asked` for."""

    folder: Path
    asked: float
    made: float
    by: "Shard | None" = None  # that exits, and answers only for the pushes of its present boot


class Options(NamedTuple):
    """Those of a job's trainers."""

    max_norm: float | None = None
    overlap: bool = False
    compression: str | None = None


def own_names(job, index):
    """Of a shard's count, mean and twin."""
    for kind in [*_KINDS, "twin"]:
        names = (f"{kind}{number}" for number in itertools.count())
        yield next(name for name in names if shard_of(name, 0, job.size) == index)


class Shard:
    def __init__(self, job, index, port=7000):
        self.job, self.index, self.address = job, index, Address("127.0.0.1", port + index)
        self.count, self.mean, self.twin = own_names(job, index)
        self.addresses = [self.address]
        self.ends = []  # when each of its daemons ended
        self.start()

    def __repr__(self):
        return f"shard {self.index}"

    def start(self):
        self.process, self.is_stopping = self.job.world.process(repr(self)), False
        self.process.spawn(self._serve)

    def _serve(self):
        job = self.job
        own = {"listen": self.address, "index": self.index, "shards": job.size}
        status = serve(Settings(**own | job.flags))
        job.world.note(f"exits with {status}")
        if status == 0:
            self._note_clean_exit()
        self.kill()

    def _note_clean_exit(self):
        job = self.job
        job.fired["clean exit"] += 1
        job.promises.append(Promise(job.checkpoints()[-1], job.world.now, job.world.now, self))

    def is_serving(self):
        return self.address.port in self.job.world.network.listeners and not self.is_stopping

    def terminate(self):
        self.is_stopping = True
        self.process.signal_handlers[signal.SIGTERM](signal.SIGTERM, None)

    def kill(self, *, silently=False):
        self.ends.append(self.job.world.now)
        self.process.kill(silently=silently)
        self.job.changed.notify()


class Trainer:
    """A loop on the public API, or with overlap on the adapters'. `expects` is its `trainers=`."""

    def __init__(self, job, expects):
        self.job, self.expects, self.number = job, expects, len(job.trainers) + 1
        self.name, self.state = f"t{self.number}", "joining"
        self.steps = job.random.randint(2, 8)
        self.forecast = Forecast() if job.overlap and job.random.random() < 0.95 else None
        self.was_elected = self.has_initialised = self.has_joined = False
        self.process = job.world.process(self.name)
        self.process.spawn(self._run)

    def __repr__(self):
        return self.name

    def _enter(self, state):
        self.state = state
        self.job.world.note(state)
        self.job.changed.notify()

    def _run(self):
        job = self.job
        try:
            with job.connect(self.name, compression=job.compression) as client:
                self._join(client)
                self._train(client)
                self._enter("leaving")
        except StateError as error:
            # An initialiser fails if it is evicted, a shard restarts, or a lost frame comes late.
            was_disturbed = bool(self.process.paused_until or job.world.network.loss)
            was_disturbed |= job.has_cut_off_trainers
            was_disturbed |= "restarted during initialisation" in str(error)
            if self.state != "initialising" or not was_disturbed:
                raise
            job.world.note(repr(error))
            job.add_trainer(self.expects)
        self.process.kill()
        self._enter("done")

    def _join(self, client):
        if client.begin_init_params(trainers=self.expects, **self.job.policy):
            self.was_elected = True
            self._enter("initialising")
            for name, (dtype, optimizer, _) in self.job.parameters.items():
                client.init_param(name, _one_hot(-1, self.number, dtype), optimizer)
            client.finish_init_params()
            self.has_initialised = True
        self.has_joined = True
        self._enter("joined")

    def _train(self, client):
        job, round = self.job, None
        for _ in range(self.steps):
            if round is None:
                round, joined = self._first_round(client), job.world.now
            self._enter("computing")
            sleep(1.2 * LEASE if job.random.random() < 0.01 else job.random.choice([0, 0.01, 0.05]))
            push = self._push(client, round, joined)
            round = round + 1 if push.acknowledged else None

    def _first_round(self, client):
        version = client.get_params().version
        if self.job.mode == "sync" and any(shard.ends for shard in self.job.shards):
            return client._trainer.round  # trainers that return later may have raised the version
        if self.job.mode != "ssp":
            return version
        rounds = [t["round"] for t in self.job.status(client)["trainers"] if t["name"] == self.name]
        return max(rounds, default=0)

    def _push(self, client, round, joined):
        job, warned = self.job, len(self.process.warnings)
        names = [name for name in job.parameters if job.random.random() >= job.sparsity]
        names = [name for name in job.parameters if job.twins.get(name, name) in names]
        weight = self.number if self.forecast else job.random.randint(1, 4)
        push = Push(len(job.pushes), self, joined, round, weight, names, job.world.now)
        job.pushes.append(push)
        assert push.number < SIZE - 1
        gradients = {
            name: _one_hot(push.number, sign, dtype)
            for name, (dtype, _, sign) in job.parameters.items()
            if name in names
        }
        more = job.more_gradients(client, push)
        self._enter("pushing")
        options = {"weight": weight, "settings": None, "max_grad_norm": job.max_norm}
        if self.forecast:
            early = self._backward(client, gradients)
            push.pulled = adapters.step(
                client, gradients | more, None, forecast=self.forecast, **options
            )
            if early:
                job.fired["redone step" if early.redone else "overlapped step"] += 1
                is_cut = any(len(set(order)) > len(_KINDS) for order in early.orders)
                job.fired["slab in parts"] += is_cut and not early.redone
        else:
            push.pulled = client.step(gradients | more, **options)
        push.ended, push.acknowledged = job.world.now, push.pulled.applied
        push.warnings = self.process.warnings[warned:]
        job.world.note(f"{push} gave version {push.pulled.version}")
        job.fired["eviction"] += not push.acknowledged
        return push

    def _backward(self, client, gradients):
        """Hand the gradients over one by one. Now and then one is not what the step will push."""
        job, forecast = self.job, self.forecast
        if forecast.is_on:
            adapters.begin_early(client, forecast, None)
        for name in sorted(gradients, reverse=self.number % 3 > 0):
            sleep(job.random.choice([0, 0.002]))
            forecast.finished[name] = None
            if forecast.early:
                is_edited = job.random.random() < 0.02
                adapters.offer_early(client, forecast.early, name, gradients[name] + is_edited)
        sleep(job.random.choice([0, 0.02]))
        return forecast.early


class Job:
    """Each fault is a function of the job, and runs in a thread of its own from the start.

    The seed picks every trait that is not `fixed`. `flags` go to each daemon.
    """

    def __init__(self, seed, mode, folder, faults, *, flags=None, options=None, **fixed):
        self.world, self.mode, self.folder = World(seed), mode, folder
        self.random = random.Random(f"job {seed} {mode}")
        self.fired, self.changed = self.world.fired, Signal()
        assert fixed.keys() <= _TRAITS.keys()
        traits = {name: self.random.choice(values) for name, values in _TRAITS.items()} | fixed
        self.size, self.quorum, self.sparsity = traits["size"], traits["quorum"], traits["sparsity"]
        self.transport = traits["transport"]
        self.staleness = traits["staleness"] if mode == "ssp" else None
        self.policy = {"mode": mode, "staleness": self.staleness}
        self.world.scheduler.preemption = traits["preemption"]
        self.world.network.loss, self.world.network.delay = traits["loss"], traits["delay"]
        self.max_norm, self.overlap, self.compression = options or Options()
        self.flags = {
            "device": "cpu",
            "lease": LEASE,
            "max_memory": 1 << 20,
            "checkpoint_dir": folder,
            "checkpoint_every": traits["checkpoint_every"],
            "keep": 1000,
        } | (flags or {})
        self.shards, self.trainers, self.pushes, self.promises = [], [], [], []
        self.final = self.final_status = None
        self.has_cut_off_trainers = False
        self.record_outage_end = 0  # until then, a checkpoint may not find a new primary
        self._faults = faults

    def run(self):
        self.world.run(self._main)
        return self

    def _main(self):
        self.shards = [*map(self.start_shard, range(self.size))]
        self.parameters = {
            getattr(shard, kind): traits for shard in self.shards for kind, traits in _KINDS.items()
        }
        self.twins = {shard.twin: shard.mean for shard in self.shards if self.overlap}
        self.parameters |= dict.fromkeys(self.twins, _KINDS["mean"])
        for _ in range(self.quorum):
            self.add_trainer(self.quorum)
        threads = [self.world.process(fault.__name__).spawn(fault, self) for fault in self._faults]
        for thread in threads:
            thread.join()
        self.until(lambda: not self.working())
        self.world.network.loss = self.world.network.delay = 0
        sleep(0.3)  # for what a dead trainer had sent
        with self.connect("reader") as client:
            self.final, self.final_status = client.get_params(), self.status(client)
            self.read_more(client)

    def start_shard(self, index):
        return Shard(self, index)

    def more_gradients(self, client, push):
        return {}

    def read_more(self, client):
        pass

    def add_trainer(self, expects=1):
        self.trainers.append(Trainer(self, expects))

    def working(self):
        return [trainer for trainer in self.trainers if trainer.process.alive]

    def until(self, condition, timeout=None):
        """The condition is tried whenever a trainer changes its state, or a process ends."""
        return wait([self.changed], condition, timeout)

    def connect(self, name, **options):
        addresses = [str(address) for shard in self.shards for address in shard.addresses]
        return Client(addresses, name=name, transport=self.transport, timeout=_TIMEOUT, **options)

    def status(self, client):
        """One that every shard has answered."""
        while True:
            status = client.status()
            if not any(shard["error"] for shard in status["shards"]):
                return status
            sleep(0.05)

    def checkpoints(self):
        return sorted(self.folder.glob("checkpoint-*"))


def _one_hot(index, value, dtype):
    values = np.zeros(SIZE, dtype)
    values[index] = value
    return values
