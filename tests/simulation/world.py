"""A seeded world: simulated time, tasks, and a network that delays, drops and repeats.

A task is a generator. It yields a number to sleep, or a condition to wait for.
"""

import heapq
import itertools
import random

from pserver_proto.errors import PServerError, UnavailableError


class Task:
    def __init__(self, steps, owner):
        self.steps, self.owner = steps, owner
        self.done = False
        self.result = self.error = None

    def outcome(self):
        if self.error:
            raise self.error
        return self.result


class Process:
    """What tasks belong to. They end with it, and stand still while it is frozen."""

    alive = True
    frozen_until = 0.0


class World:
    def __init__(self, seed, faults):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.faults = faults  # a Counter of what really happened
        self.loss = self.rng.choice([0, 0.03, 0.1])
        self._timers, self._blocked, self._order = [], [], itertools.count()

    def spawn(self, steps, owner, delay=0.0):
        task = Task(steps, owner)
        self._wake(task, self.now + delay)
        return task

    def _wake(self, task, when):
        heapq.heappush(self._timers, (when, next(self._order), task))

    def run(self, until, limit):
        while not until():
            assert self._timers and self.now < limit, "deadlock"
            self.now, _, task = heapq.heappop(self._timers)
            if task.owner.alive and task.owner.frozen_until > self.now:
                self._wake(task, task.owner.frozen_until + self.rng.random() / 100)
            elif task.owner.alive:
                self._step(task)
                self._unblock()

    def _step(self, task):
        try:
            wish = next(task.steps)
        except StopIteration as stop:
            task.done, task.result = True, stop.value
        except PServerError as error:
            task.done, task.error = True, error
        else:
            if callable(wish):
                self._blocked.append((wish, task))
            else:
                self._wake(task, self.now + wish)

    def _unblock(self):
        blocked, self._blocked = self._blocked, []
        for condition, task in blocked:
            if task.owner.alive and condition():
                self._wake(task, self.now + self.rng.random() / 1000)
            elif task.owner.alive:
                self._blocked.append((condition, task))

    def latency(self):
        return self.rng.expovariate(300) if self.rng.random() < 0.97 else self.rng.random() / 4

    def attempt(self, server, handler):
        """Run `handler()` on a server. A lost connection leaves it running there, unanswered."""
        lost = self.rng.random() < self.loss
        if lost and self.rng.random() < 0.4:
            self.faults["dropped request"] += 1
        else:
            task = self.spawn(handler(), server, self.latency())
            if not lost:
                yield from wait(lambda: task.done or not server.alive)
                yield self.latency()
                if server.alive:
                    return task.outcome()
            self.faults["repeated request"] += lost
        yield self.latency() + 0.02
        raise UnavailableError("no reply")

    def all_of(self, owner, tasks):
        """Run at once, and stop all at the first error."""
        group = Group(owner)
        running = [self.spawn(steps, group) for steps in tasks]
        yield from wait(lambda: all(t.done for t in running) or any(t.error for t in running))
        group.stopped = True
        return [task.outcome() for task in running]


class Group:
    """Some of a process's tasks."""

    def __init__(self, process):
        self.process, self.stopped = process, False

    @property
    def alive(self):
        return self.process.alive and not self.stopped

    @property
    def frozen_until(self):
        return self.process.frozen_until


def wait(condition):
    while not condition():
        yield condition
