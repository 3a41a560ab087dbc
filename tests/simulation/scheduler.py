"""Threads as greenlets, which run one at a time, in virtual time and in a seeded order."""

import heapq
import itertools
import math
import random

from greenlet import GreenletExit, getcurrent, greenlet

_PREEMPTION_SECONDS = 0.005  # on average


class Scheduler:
    def __init__(self, seed):
        self.random = random.Random(f"schedule {seed}")
        self.now = 1.0
        self.preemption = 0.0  # the chance that a thread is interrupted before it takes a lock
        self.threads = {}  # those that have not ended, as keys
        self.failure = None
        self._events, self._order = [], itertools.count()

    def at(self, when, action, *arguments):
        """`action` runs outside any thread, so it must not block."""
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def run(self, main, seconds):
        """Until the thread `main` ends. The first uncaught error of any thread is raised here."""
        while not main.dead and not self.failure:
            assert self._events and self.now < seconds, "deadlock"
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        if self.failure:
            raise self.failure

    def close(self):
        """Unwind all threads, also those of killed processes."""
        while self.threads:
            thread, _ = self.threads.popitem()
            while not thread.dead:  # its clean-up may block again
                thread.throw(GreenletExit)
        self._events.clear()


class Process:
    """Its threads stand still while it is paused. Once it is killed, they run no further line."""

    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.alive, self.paused_until = True, 0.0
        self.resources = {}  # as keys; the system closes them when the process ends
        self.files = []  # those that it has locked
        self.cut_off = None, 0.0  # from this folder, until then
        self.signal_handlers = {}
        self.warnings = []

    def spawn(self, function, *arguments):
        return Thread(self, function, arguments)

    def pause(self, seconds):
        self.paused_until = max(self.paused_until, self.scheduler.now + seconds)

    def kill(self, *, silently=False):
        """`silently` is a power cut: no peer sees a connection close."""
        self.alive = False
        resources, self.resources = self.resources, {}
        for resource in [*self.files, *(() if silently else resources)]:
            resource.close()


class Thread(greenlet):
    def __init__(self, process, function, arguments):
        creator = getcurrent()
        super().__init__(parent=creator.parent if isinstance(creator, Thread) else creator)
        self.process, self.scheduler = process, process.scheduler
        self.turn = 0  # counts its waits, so that a wake-up for an earlier one is ignored
        self.ended = Signal()
        self._function, self._arguments = function, arguments
        self.scheduler.threads[self] = None
        self.wake(0)

    def run(self):
        try:
            self._function(*self._arguments)
        except Exception as error:
            error.add_note(f"in {self.process.name}, at {self.scheduler.now:.3f} s")
            self.scheduler.failure = self.scheduler.failure or error
        self.scheduler.threads.pop(self, None)
        self.ended.notify()

    def join(self, timeout=None):
        wait([self.ended], lambda: self.dead, timeout)

    def wake(self, turn, when=0.0):
        scheduler = self.scheduler
        if turn == self.turn:
            when = max(when, scheduler.now) + scheduler.random.random() * 1e-5
            scheduler.at(when, self._resume, turn)

    def _resume(self, turn):
        if turn != self.turn or not self.process.alive:
            return
        if self.process.paused_until > self.scheduler.now:
            self.wake(turn, self.process.paused_until)
        else:
            self.turn += 1
            self.switch()


class Signal:
    """What threads wait on. Notify it after any change that their conditions may depend on."""

    def __init__(self):
        self.waiting = {}  # the turn of each thread

    def notify(self):
        if self.waiting:
            waiting, self.waiting = self.waiting, {}
            for thread, turn in waiting.items():
                thread.wake(turn)


def wait(signals, condition, timeout=None):
    """Whether `condition` came to hold in time."""
    if condition():
        return True
    thread = getcurrent()
    end = math.inf if timeout is None else thread.scheduler.now + timeout
    while thread.scheduler.now < end:
        for signal in signals:
            signal.waiting[thread] = thread.turn
        if end < math.inf:
            thread.wake(thread.turn, end)
        thread.parent.switch()
        if condition():
            return True
    return False


def sleep(seconds):
    wait([], bool, seconds)


def preempt():
    """Perhaps let other threads run first."""
    scheduler = getattr(getcurrent(), "scheduler", None)  # finalisers may run outside any thread
    if scheduler and scheduler.random.random() < scheduler.preemption:
        sleep(scheduler.random.expovariate(1 / _PREEMPTION_SECONDS))


def this_process():
    return getcurrent().process
