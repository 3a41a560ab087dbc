"""Bursts of short-lived clients that push, write and load, each with a fault and then an audit.

The seed fixes the job, the calls and the faults. How they interleave is up to the machine.
"""

import itertools
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from tests.support.harness import TRANSPORTS, Cluster, wait_for
from tests.system.chaos import model
from tests.system.chaos.books import Books, calls_in
from tests.system.chaos.clients import Script
from tests.system.chaos.events import Events

_POLICIES = [{"mode": "sync"}, {"mode": "async"}, {"mode": "ssp", "staleness": 1}]
_WRITES = ["set_params", "set_state", "set_rows"]
_SHARD_FAULTS = ["kill", "kill", "kill both", "kill twice"]
_BURST_SECONDS = 120
_FIRST_GUESS_SECONDS = 0.04  # for a call of a kind that has not been timed yet

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([Script.__module__])


class Chaos:
    def __init__(self, rng, cluster, folder):
        self.faults, self.lost = Counter(), set()
        self.events, self.policy = Events(folder / "events"), rng.choice(_POLICIES)
        self._rng, self._cluster, self._folder = rng, cluster, folder
        self._numbers = defaultdict(itertools.count)
        self._running = {}  # processes by client

    def initialise(self):
        """Shards die under one initialiser after another. Other clients may set rows before
        that, or meanwhile."""
        rng = self._rng
        has_early_rows = rng.random() < 0.5
        if has_early_rows:
            self._start([("init_table", 0), *self._calls(["set_rows"], 3)])
            self._wait_for_clients()
        since = len(self.events.read())
        if has_early_rows:
            self._start([("init_table", 0), *self._calls(["set_rows"], 40)])
        for _ in range(2):
            loads_first = not has_early_rows and rng.random() < 0.5  # a load would remove them
            self._start(self._calls(["push"], 5), trainers=2, loads_first=loads_first)
        for kind in ["init_param"] * rng.randint(0, 1) + ["finish_init_params"] * 2:
            self._await_call(kind, since)
            self._fault(rng.choice(_SHARD_FAULTS))
            since = len(self.events.read())
        self._audit()

    def work(self):
        rng, since = self._rng, len(self.events.read())
        trainers = [self._start_trainer() for _ in range(rng.choice([0, 1, 2, 2]))]
        for _ in range(2):
            self._start(self._calls(_WRITES, rng.randint(1, 5)), lingers=rng.random() < 0.4)
        self._start(self._calls(["save", *_WRITES], 3))
        self._await_call(rng.choice([*_WRITES, "save", None, *["push"] * 2 * len(trainers)]), since)
        fault = rng.choice([*_SHARD_FAULTS, "stop", *["kill a trainer"] * len(trainers)])
        if fault == "kill a trainer":
            process = self._running.pop(victim := rng.choice(trainers))
            process.kill()
            process.join()
            self.events.add("killed", client=victim)
            self.faults[fault] += 1
        else:
            self._fault(fault)
        self._audit()

    def load(self):
        """The fault is meant for the second load. The first shows how long one takes, but that is
        so short that a random instant seldom finds half of it acknowledged. So some pause there."""
        rng, since = self._rng, len(self.events.read())
        bases = [10 * (100_000 + next(self._numbers["load"])) for _ in range(2)]
        instant = rng.choice(["pause", "pause", "load", None])
        loader = self._start(
            [("load", base) for base in bases],
            pauses_in=bases[1] if instant == "pause" else None,
            **rng.choice([{}, {"trainers": 1}, {"lingers": True}]),
        )
        if rng.random() < 0.5:
            self._start_trainer()
        if instant == "pause":
            wait_for(lambda: loader in self.events.clients("pauses"), _BURST_SECONDS)
        else:
            self._await_call(instant, since, skipped=1)
        self._fault(rng.choice(_SHARD_FAULTS))
        self._audit()

    def _calls(self, kinds, count):
        chosen = self._rng.choices(kinds, k=count)
        calls = [(kind, next(self._numbers[kind])) for kind in chosen]
        assert all(n < model.LIMITS.get(kind, n + 1) for kind, n in calls), "lower --bursts"
        return calls

    def _script(self, **fields):
        name, transport = 1 + next(self._numbers["client"]), self._rng.choice(TRANSPORTS)
        return Script(name, self._cluster.address, self.events, self._folder, transport, **fields)

    def _start(self, calls, *, trainers=0, **fields):
        """With `trainers`, the client joins the job and expects that many."""
        policy = self.policy | {"trainers": trainers} if trainers else None
        script = self._script(calls=calls, policy=policy, **fields)
        self._running[script.name] = _context.Process(target=script.run)
        self._running[script.name].start()
        return script.name

    def _start_trainer(self):
        calls = self._calls(["push"] * 30 + _WRITES, self._rng.randint(10, 40))
        return self._start(calls, trainers=1)

    def _are_idle(self):
        lingering = self.events.clients("lingers")
        return all(name in lingering or not p.is_alive() for name, p in self._running.items())

    def _await_call(self, kind, since, skipped=None):
        """Returns at a random instant of such a call, or else once no client is at work."""
        if skipped is None:
            skipped = self._rng.randrange(10) if kind == "push" else 0
        share, deadline = self._rng.random(), time.monotonic() + _BURST_SECONDS
        while not self._are_idle():
            events = self.events.read()
            begun = [e for e in events[since:] if e.what == "begin" and e.kind == kind]
            if len(begun) > skipped:
                timed = [c.seconds for c in calls_in(events) if c.kind == kind and c.acknowledged]
                seconds = statistics.median_low(timed or [_FIRST_GUESS_SECONDS])
                time.sleep(max(0, begun[skipped].time + share * seconds - time.monotonic()))
                return
            assert time.monotonic() < deadline, f"clients hang: {events[-10:]}"
            time.sleep(0.001)

    def _fault(self, fault):
        cluster, first = self._cluster, self._rng.randrange(model.SHARDS)
        victims = [first, 1 - first] if fault == "kill both" else [first]
        self.faults[fault] += 1
        for _ in range(2 if fault == "kill twice" else 1):
            for shard in victims:
                self._end_shard(shard, is_gentle=fault == "stop")
            for shard in victims:
                cluster.restart(shard)

    def _end_shard(self, shard, *, is_gentle):
        process = self._cluster.shards[shard].process
        self.events.add("death", shard=shard)
        if is_gentle:
            process.terminate()
            process.wait(_BURST_SECONDS)
        self._cluster.kill(shard)
        self.events.add("dead", shard=shard, status=process.returncode)

    def _wait_for_clients(self):
        wait_for(self._are_idle, _BURST_SECONDS)
        for name, process in self._running.items():
            self.events.add("wake", client=name)
            process.join(_BURST_SECONDS)
            assert process.exitcode == 0, f"client {name} failed; its traceback is above"
        self._running.clear()

    def _audit(self):
        self._wait_for_clients()
        with self._script().connected() as ps:
            state = model.State(ps)
        books = Books(self.events.read(), state, self.policy["mode"])
        assert not books.problems, "\n".join(["the books do not balance:", *books.problems[:10]])
        self.lost |= books.lost

    def end_clients(self):
        for process in self._running.values():
            process.kill()
            process.join()


def _interrupted(events):
    """The kinds of the calls that were under way at each death of a shard."""
    under_way, found = {}, Counter()
    for event in events:
        if event.what == "begin":
            under_way[event.client] = event.kind
        elif event.what in ("end", "failure", "killed"):
            under_way.pop(event.client, None)
        elif event.what == "death":
            found.update(set(under_way.values()) or ["none"])
    return found


def _listed(counts):
    return ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items())) or "none"


def run(seed, *, bursts):
    rng = random.Random(seed)
    flags = {"device": "cpu", "checkpoint_every": rng.choice([0, 0, 0.5])}
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(model.SHARDS, checkpoint_dir=Path(folder, "saved"), **flags) as cluster,
    ):
        chaos = Chaos(rng, cluster, Path(folder))
        print(f"seed {seed}: {chaos.policy}, {flags}", flush=True)
        try:
            chaos.initialise()
            for burst in itertools.islice(
                itertools.cycle([chaos.work, chaos.load, chaos.work]), bursts
            ):
                burst()
        except BaseException:
            for event in chaos.events.read():
                if event.what in ("death", "dead", "warning", "failure"):
                    print(vars(event))
            raise
        finally:
            chaos.end_clients()
        events = chaos.events.read()
    print("faults:", _listed(chaos.faults))
    print("calls under way when a shard died:", _listed(_interrupted(events)))
    print("acknowledged:", _listed(Counter(c.kind for c in calls_in(events) if c.acknowledged)))
    print("lost, and reported:", _listed(Counter(kind for kind, _ in chaos.lost)))
    print("the books balance", flush=True)
