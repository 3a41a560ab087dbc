"""When a reader polls before it sleeps, on a clock that the test moves."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pserver_proto.wire import waiting
from tests.support.systems import linux_only

EVENTS = [(3, 1)]


class Machine:
    """A frame arrives `delay` after each wait begins, and giving up the core takes `turn`."""

    def __init__(self, monkeypatch, **options):
        self.now = 0.0
        self._waiter = waiting.Waiter(**options)
        monkeypatch.setattr(waiting, "perf_counter", lambda: self.now)
        monkeypatch.setattr(waiting.os, "sched_yield", self._give_way)

    def _give_way(self):
        self.now += self._turn
        self._polled = True

    def poll(self, timeout):
        if timeout != 0:
            self.now = max(self.now, self._arrival)
        return EVENTS if self.now >= self._arrival else []

    def share_polled(self, *, delay, turn, waits=1000):
        self._turn, count = turn, 0
        for _ in range(waits):
            self._arrival, self._polled = self.now + delay, False
            assert self._waiter.wait(self, None) == EVENTS
            count += self._polled
        return count / waits


@pytest.mark.parametrize(
    "in_vain", [{"delay": 0.05, "turn": 1e-5}, {"delay": 1e-4, "turn": 4e-3}], ids=["slow", "busy"]
)
def test_polling_stops_while_it_does_not_pay(monkeypatch, in_vain):
    machine, brief = Machine(monkeypatch), {"delay": 1e-4, "turn": 1e-5}
    assert machine.share_polled(**brief) == 1
    machine.share_polled(**in_vain, waits=3)
    assert machine.share_polled(**brief) == 1  # a hiccup changes nothing
    assert machine.share_polled(**in_vain) < 0.05
    assert machine.share_polled(**brief) > 0.9


@linux_only("SCHED_BATCH")
def test_a_lanes_thread_gives_way_only_while_polling_pays(monkeypatch):
    def policies(first, **options):
        os.sched_setscheduler(0, first, os.sched_param(0))
        machine, seen = Machine(monkeypatch, **options), []
        # A free core, a busy one, one that is free for a moment, and one that stays free.
        for turn, waits in [(1e-5, 1000), (4e-3, 1000), (1e-5, 100), (1e-5, 1000)]:
            assert machine.share_polled(delay=1e-4, turn=turn, waits=waits) > 0
            seen.append(os.sched_getscheduler(0))
        return seen

    def in_a_thread(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(policies, *arguments, **options).result()

    usual, batch, idle = os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_IDLE
    try:
        assert in_a_thread(usual) == [usual] * 4  # a trainer's thread is its own
    except OSError:
        pytest.skip("this sandbox forbids changing a thread's policy")
    assert in_a_thread(usual, owns_thread=True) == [batch, usual, usual, batch]
    assert in_a_thread(idle, owns_thread=True) == [idle] * 4  # an operator's choice stands
