"""Connections that keep their messages in order, delay them, and sometimes break."""

import collections
import itertools

from tests.simulation.scheduler import Signal, this_process, wait

_LATENCY_SECONDS = 0.002  # on average
_LONGEST_DELAY_SECONDS = 0.25


class Network:
    """`fired` counts each fault that happens."""

    def __init__(self, scheduler, fired):
        self.scheduler, self.fired = scheduler, fired
        self.loss = self.delay = 0.0  # the chance of each, for one message
        self.listeners = {}  # by port
        self.numbers = itertools.count(20_000)  # for ports and descriptors
        self._partitions = []

    def part(self, side, others, seconds):
        """Hold all messages between two groups of processes. None stands for all the rest."""
        self._partitions.append((side, others, self.scheduler.now + seconds))

    def healed(self, first, second):
        """When messages pass between these two."""
        return max(
            (
                end
                for side, others, end in self._partitions
                for near, far in ((first, second), (second, first))
                if near in side and (far not in side if others is None else far in others)
            ),
            default=0,
        )

    def latency(self):
        random = self.scheduler.random
        if random.random() < self.delay:
            self.fired["delay"] += 1
            return random.random() * _LONGEST_DELAY_SECONDS
        return random.expovariate(1 / _LATENCY_SECONDS)

    def connect(self, port, greeting=None):
        """The caller's end. If nobody listens, it soon closes."""
        listener = self.listeners.get(port)
        near = End(self, this_process(), "request")
        far = End(self, listener.process if listener else None, "reply")
        near.peer, far.peer = far, near
        if listener:
            listener.on_connection(far, greeting)
        else:
            far.close()
        return near

    def pair(self):
        """Two ends within this process, with no faults between them."""
        near, far = End(self, this_process(), None), End(self, this_process(), None)
        near.peer, far.peer = far, near
        return near, far


class Listener:
    def __init__(self, network, port, on_connection):
        self.port, self.process = port or next(network.numbers), this_process()
        self.on_connection, self._network = on_connection, network
        assert self.port not in network.listeners, f"port {port} is taken"
        network.listeners[self.port] = self.process.resources[self] = self

    def close(self):
        if self._network.listeners.get(self.port) is self:
            del self._network.listeners[self.port]


class End:
    """One end of a connection. `sends` says what its messages are, for the count of faults."""

    def __init__(self, network, process, sends):
        self.peer = None
        self.inbox, self.changed = collections.deque(), Signal()
        self.is_over = False  # nothing more will arrive
        self._network, self._process, self._sends = network, process, sends
        self._is_shut = False  # nothing more will leave
        self._last_arrival = 0.0
        if process:
            process.resources[self] = self

    def is_readable(self):
        return bool(self.inbox) or self.is_over

    def wait(self, timeout=None):
        return wait([self.changed], self.is_readable, timeout)

    def send(self, message):
        if self._is_shut:
            return
        network, random = self._network, self._network.scheduler.random
        if not self._sends or random.random() >= network.loss:
            self._transmit(self.peer._arrive, message)
            return
        if self._sends == "request" and random.random() < 0.5:
            network.fired["request that outlives its connection"] += 1
            late = network.scheduler.now + random.random() * _LONGEST_DELAY_SECONDS
            self._last_arrival = max(self._last_arrival, late)  # so a retry may pass it
            self._transmit(self.peer._arrive, message)
        else:
            network.fired[f"lost {self._sends}"] += 1
        self._shut()
        self.peer._shut()

    def close(self):
        self._shut()
        self.inbox.clear()
        self._end()
        if self._process:
            self._process.resources.pop(self, None)

    def _shut(self):
        if not self._is_shut:
            self._is_shut = True
            self._transmit(self.peer._end)

    def _transmit(self, action, *arguments):
        scheduler, latency = self._network.scheduler, self._network.latency() if self._sends else 0
        start = max(scheduler.now, self._network.healed(self._process, self.peer._process))
        self._last_arrival = max(self._last_arrival, start + latency)
        scheduler.at(self._last_arrival, action, *arguments)

    def _arrive(self, message):
        if not self.is_over:
            self.inbox.append(message)
            self.changed.notify()

    def _end(self):
        self.is_over = True
        self.changed.notify()
