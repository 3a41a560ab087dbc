"""Seeded schedules of whole jobs, checked against what the trainers themselves wrote down."""

from collections import Counter, defaultdict
from fractions import Fraction

import pytest

from pserver_proto.errors import PServerError
from pserver_proto.model.specs import Policy
from tests.simulation.actors import LEASE, UNITS, Shard, Trainer
from tests.simulation.world import Process, World, wait

SCHEDULES = 700  # of each mode


class Simulation:
    def __init__(self, seed, policy, faults):
        self.world = world = World(seed, faults)
        self.policy, rng = policy, world.rng
        self.quorum, self.elections = rng.randint(1, 4), 0
        self.pushes, self.checkpoints, self.trainers = [], [], []
        self.rolled_back, self.saving = set(), False
        self.shards = [Shard(self, index) for index in range(rng.randint(1, 3))]
        for _ in range(self.quorum):
            self.add_trainer()
        events = [self.add_trainer, self.kill, self.freeze, self.save, self.save, self.roll_back]
        self.events = [
            world.spawn(self._later(rng.choice(events)), Process())
            for _ in range(rng.randint(0, 6))
        ]

    def run(self):
        self.world.run(
            lambda: (
                all(task.done for task in self.events)
                and all(trainer.task.done or not trainer.alive for trainer in self.trainers)
            ),
            limit=120,
        )
        for task in self.events + [trainer.task for trainer in self.trainers]:
            task.outcome()

    def _later(self, event):
        yield self.world.rng.random() * self.world.rng.choice([0.1, 0.5, 2])
        yield from event() or ()

    def add_trainer(self):
        self.trainers.append(Trainer(self, f"t{len(self.trainers)}", self.world.rng.randint(2, 8)))

    def kill(self):
        victim = self.world.rng.choice(self.trainers)
        victim.die(silently=self.world.rng.random() < 0.3)
        self.world.faults["death"] += not victim.task.done
        if not victim.counted:  # or the first round would rightly wait for ever
            self.add_trainer()

    def freeze(self):
        victim = self.world.rng.choice(self.trainers)
        victim.frozen_until = self.world.now + self.world.rng.random() * 2 * LEASE

    def save(self):
        yield from wait(lambda: not self.saving)
        self.saving, guest, shards = True, f"save {self.world.now}", list(self.shards)

        def ask(method, *arguments):
            calls = [
                self.world.attempt(s, lambda s=s: getattr(s, method)(*arguments)) for s in shards
            ]
            return self.world.all_of(Process(), calls)

        try:
            round = max((yield from ask("hold", guest)))
            self.checkpoints.append((round, (yield from ask("snapshot", guest, round))))
            self.world.faults["checkpoint"] += 1
        except PServerError:
            self.world.faults["failed checkpoint"] += 1
        self.saving = False

    def roll_back(self):
        yield from self.save()
        yield self.world.rng.random() / 3
        index = self.world.rng.randrange(len(self.shards))
        if self.checkpoints and self.shards[index].alive:
            self.shards[index].alive = False
            self.rolled_back.add(index)
            self.world.faults["rollback"] += 1
            yield self.world.rng.random() * 2 * LEASE
            self.shards[index] = Shard(self, index, self.checkpoints[-1][1][index])
            yield 2 * LEASE
            if not self.shards[index].resumed:
                # To this shard the job starts afresh, so it needs all of its trainers again.
                for _ in range(sum(not t.alive or t.task.done for t in self.trainers)):
                    self.add_trainer()

    def check_staleness(self, push):
        if self.policy.mode == "ssp" and not self.rolled_back:
            for other in self.trainers:
                if other.seated and all(other.id in shard.job.members for shard in self.shards):
                    assert push.round - (other.round + 1) <= self.policy.staleness


def pushes_in(history):
    return [push for update in history for _, push in update.gradients]


def check_exactly_once(sim):
    for shard in sim.shards:
        for unit in UNITS:
            applied = Counter(pushes_in(shard.history[unit]))
            for push in sim.pushes:
                due = unit in push.units[shard.index]
                assert applied[push] <= due
                if push.acknowledged and shard.index not in sim.rolled_back:
                    assert applied[push] == due


def check_losses_are_reported(sim):
    """Unit 0 is in every push, so what it lacks is what a rollback has cost."""
    for shard in sim.shards:
        job, applied = shard.job, pushes_in(shard.history[0])
        if (
            shard.index in sim.rolled_back
            and job.progress()
            and all(p.acknowledged for p in sim.pushes)
        ):
            lost = job.lost
            if sim.policy.mode == "sync":
                assert len(shard.history[0]) == job.version - lost
            else:  # a push that straddles the checkpoint is reported, though a part survives
                assert len(applied) >= job.version - lost
            sim.world.faults["reported loss"] += lost > 0


def mean(update):
    return Fraction(
        sum(weight * id(push) for weight, push in update.gradients), update.total_weight
    )


def check_rounds(sim):
    """The naive model: group pushes by round number, and take each group's weighted mean."""
    rounds = defaultdict(list)
    for push in sim.pushes:
        rounds[push.round].append(push)
    for shard in sim.shards:
        for unit in UNITS:
            history = shard.history[unit]
            numbers = [{push.round for _, push in update.gradients} for update in history]
            assert all(len(number) == 1 for number in numbers), "a push entered another round"
            updates = {
                number.pop(): update for number, update in zip(numbers, history, strict=True)
            }
            assert list(updates) == sorted(updates) and len(updates) == len(history)
            if shard.index in sim.rolled_back:
                continue
            for number, pushes in rounds.items():
                given = [push for push in pushes if unit in push.units[shard.index]]
                if given and all(push.acknowledged for push in pushes):
                    total = sum(push.weight * id(push) for push in given)
                    assert mean(updates[number]) == Fraction(total, sum(p.weight for p in pushes))
                for push in pushes:
                    if push.acknowledged:
                        expected = [update for at, update in updates.items() if at <= number]
                        assert push.pulled[shard.index, unit] == expected
            for round, states in sim.checkpoints:
                version, _, saved, *_ = states[shard.index]
                assert version == round
                assert saved[unit] == [update for at, update in updates.items() if at < round]


@pytest.mark.parametrize("policy", [Policy("sync"), Policy("ssp", 1), Policy("async")], ids=str)
def test_no_schedule_deadlocks_or_differs_from_the_naive_model(policy):
    faults = Counter()
    for seed in range(SCHEDULES):
        try:
            sim = Simulation(seed, policy, faults)
            sim.run()
            if sim.shards[0].job.election.finished:
                assert len({shard.initial for shard in sim.shards}) == 1
            check_exactly_once(sim)
            check_losses_are_reported(sim)
            if policy.mode == "sync":
                check_rounds(sim)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert len(+faults) == 9 and min(faults.values()) >= 3, faults
