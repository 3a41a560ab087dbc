"""Shards around the real Job, and trainers that speak the protocol of the .proto files."""

import copy
import math
from dataclasses import dataclass, field

from pserver.logic.job import Job
from pserver.logic.members import Applicant, Progress
from pserver_proto.errors import EvictedError, StateError, UnavailableError
from tests.simulation.world import Group, Process, wait

LEASE = 2.0
UNITS = (0, 1, 2)  # on each shard; every push has unit 0


@dataclass(eq=False)
class Push:
    """It stands for its own gradient, so a shard's history shows where each push went."""

    round: int
    weight: int
    units: list  # by shard
    acknowledged: bool = False
    pulled: dict = field(default_factory=dict)  # (shard, unit) -> history

    def __deepcopy__(self, _):
        return self


class Shard(Process):
    def __init__(self, sim, index, checkpoint=None):
        self.sim, self.world, self.index = sim, sim.world, index
        self.job = Job(arbiter=index == 0, lease=LEASE)
        self.initial = self.attempt = None
        self.resumed = False  # by a trainer that had seen the job run
        self.history = {unit: [] for unit in UNITS}  # of Updates
        self.updating = self.pauses = 0
        if checkpoint:
            version, cursors, self.history, self.initial, lost = copy.deepcopy(checkpoint)
            self.job.restore(sim.policy, version, cursors, lost)
        self.world.spawn(self._tick(), self)

    def _tick(self):
        while True:
            self.job.tick(self.world.now)
            yield 0.2

    def _wait_as(self, member, condition):
        yield from wait(lambda: member.dropped or condition())
        member.require_present()

    def attend(self, applicant, boot, seat):
        job, now = self.job, self.world.now
        if boot is None:
            member = job.join(applicant, now)
        elif boot is self:
            member = job.reconnect(applicant.trainer, now)
        elif seat is None:
            raise EvictedError("restarted")
        else:
            member = job.resume(applicant, *seat, now)
            self.resumed |= seat[2] is not None
        yield 0
        return self, member.round, job.progress()

    def elect(self, trainer):
        member, election = self.job.member(trainer), self.job.election
        yield from self._wait_as(member, lambda: election.is_open_to(trainer))
        return election.elect(trainer, int(self.world.now * 1e9))

    def init(self, attempt, value):
        self.job.election.admit(attempt)
        self.attempt, self.initial = attempt, value
        yield 0

    def finish(self, attempt):
        if not self.job.election.has_finished(attempt):
            self.job.finish_init(attempt, self.sim.policy)
            assert self.attempt == attempt, "values of another attempt were committed"
        yield 0

    def seat(self, trainer, round, seniority, running):
        self.job.seat(self.job.member(trainer), round, seniority, running, self.world.now)
        yield 0

    def leave(self, trainer):
        if member := self.job.members.get(trainer):
            self.job.drop(member, "left")
        yield 0

    def push(self, trainer, boot, push):
        if boot is not self:
            raise UnavailableError("restarted")
        job, member = self.job, self.job.member(trainer)
        job.advance(member, push.round)
        yield from self._wait_as(member, lambda: job.may_open(member, push.round))
        self.sim.check_staleness(push)
        round = job.open(member, push.round, push.weight, push.units[self.index])
        pulled = {}
        for unit in UNITS:
            yield self.world.latency()
            if unit in push.units[self.index]:
                yield from self._contribute(member, round, unit, push)
            yield from self._wait_as(member, lambda unit=unit: round.is_settled(unit))
            pulled[self.index, unit] = list(self.history[unit])
        yield from self._wait_as(member, lambda: round.done)
        return pulled, Progress(job.version, job.trainer_count)

    def _contribute(self, member, round, unit, push):
        round.offer(member.id, unit, push)
        yield from self._wait_as(
            member, lambda: round.is_settled(unit) or (round.is_ready(unit) and not self.pauses)
        )
        if not round.is_settled(unit):
            update = round.claim(unit)
            self.updating += 1
            yield self.world.latency()
            self.history[unit].append(update)
            self.updating -= 1
            self.job.settle(member, round, unit, None)

    def hold(self, guest):
        member = self.job.host(guest, "checkpoint", self.world.now + LEASE)
        yield 0
        return member.round

    def snapshot(self, guest, round):
        job, member = self.job, self.job.member(guest)
        member.expires = math.inf
        job.advance(member, round)
        yield from self._wait_as(member, lambda: job.has_reached(round))
        self.pauses += 1
        yield from wait(lambda: not self.updating)
        self.pauses -= 1
        state = job.version, job.cursors(), self.history, self.initial, job.lost
        state = copy.deepcopy(state)
        job.drop(member, "taken")
        return state


class Presence:
    def __init__(self):
        self.boot = self.failure = self.first = self.seniority = self.progress = None
        self.round = 0


class Trainer(Process):
    def __init__(self, sim, name, steps):
        self.sim, self.world, self.name, self.steps = sim, sim.world, name, steps
        self.identities = 0
        self.counted = self.seated = False
        self.presences, self.threads = [], Group(self)
        self.task = self.world.spawn(self._live(), self, self.world.latency())

    def _call(self, index, method, *arguments):
        while True:
            shard = self.sim.shards[index]
            try:
                return (
                    yield from self.world.attempt(
                        shard, lambda s=shard: getattr(s, method)(*arguments)
                    )
                )
            except UnavailableError:
                continue

    def _live(self):
        while self.steps:
            try:
                yield from self._join()
                while self.steps:
                    yield self.world.rng.choice(
                        [0, 0.01, 0.05, 1.2 * LEASE * (self.world.rng.random() < 0.1)]
                    )
                    self.steps -= 1
                    yield from self._push()
            except (EvictedError, StateError) as error:
                assert isinstance(error, EvictedError) or not self.seated, error
                self.world.faults["eviction"] += 1
            yield from self._leave()

    def _join(self):
        sim, count = self.sim, len(self.sim.shards)
        self.identities += 1
        self.id = f"{self.name}.{self.identities}"
        applicant = Applicant(self.id, self.name, self.name, sim.policy, sim.quorum)
        self.presences, self.threads = [Presence() for _ in range(count)], Group(self)
        for indices in (range(1, count), [0]):
            for index in indices:
                self.world.spawn(
                    self._attend(index, self.presences[index], applicant), self.threads
                )
            group = [self.presences[index] for index in indices]
            yield from wait(lambda group=group: all(p.first or p.failure for p in group))
            self._require_alive()
        self.counted, seniority = True, int(self.world.now * 1e9)
        if attempt := (yield from self._call(0, "elect", self.id)):
            self.world.faults["second election"] += sim.elections > 0
            sim.elections += 1
            for index in range(count):
                yield from self._call(index, "init", attempt, self.id)
            for index in reversed(range(count)):
                yield from self._call(index, "finish", attempt)
        self.round = max(presence.first[0] for presence in self.presences)
        reports = [presence.first[1] for presence in self.presences if presence.first[1]]
        running = Progress(0, max(report.trainers for report in reports)) if reports else None
        for index, presence in enumerate(self.presences):
            yield from self._call(index, "seat", self.id, self.round, seniority, running)
            presence.round, presence.seniority = self.round, seniority
        self.seated = True

    def _attend(self, index, presence, applicant):
        while True:
            shard, seat = self.sim.shards[index], None
            if presence.seniority is not None:
                seat = presence.round, presence.seniority, presence.progress
            try:
                presence.boot, *report = yield from self.world.attempt(
                    shard, lambda s=shard, seat=seat: s.attend(applicant, presence.boot, seat)
                )
            except UnavailableError:
                continue
            except EvictedError as error:
                presence.failure = error
                return
            presence.first = presence.first or report
            presence.progress = max(filter(None, [presence.progress, report[1]]), default=None)
            yield 0.4

    def _require_alive(self):
        for presence in self.presences:
            if presence.failure:
                raise presence.failure

    def _push(self):
        rng = self.world.rng
        units = [[u for u in UNITS if u == 0 or rng.random() < 0.5] for _ in self.presences]
        push = Push(self.round, rng.randint(1, 4), units)
        self.sim.pushes.append(push)
        self._require_alive()
        yield from self.world.all_of(self, [self._strand(i, push) for i in range(len(units))])
        push.acknowledged = True
        self.round += 1

    def _strand(self, index, push):
        presence, identity = self.presences[index], self.id
        while True:
            self._require_alive()
            shard, boot = self.sim.shards[index], presence.boot
            try:
                pulled, presence.progress = yield from self.world.attempt(
                    shard, lambda shard=shard, boot=boot: shard.push(identity, boot, push)
                )
            except UnavailableError:
                continue
            presence.round = push.round + 1
            push.pulled |= pulled
            return

    def _leave(self):
        self.threads.stopped, self.seated = True, False
        for shard in self.sim.shards:  # one try each, as the client makes
            try:
                yield from self.world.attempt(shard, lambda s=shard, i=self.id: s.leave(i))
            except UnavailableError:
                continue

    def die(self, *, silently):
        self.alive = False
        for shard in self.sim.shards if self.presences and not silently else ():
            if member := shard.job.members.get(self.id):
                member.disconnect(member.connection, self.world.now)
