import threading

from pserver_proto.lanes.payload import Call
from pserver_proto.net.deadline import Deadline
from trainer_client.transport.background import BackgroundExchange


class SlowToFail:
    """A part whose lane takes long to open, and is then refused."""

    descriptor = -1

    def __init__(self):
        self.calls, self.is_refused = [], threading.Event()
        self.add = self.calls.append

    def advance(self, deadline, events):
        self.is_refused.wait()
        raise RuntimeError("refused")


def test_adding_calls_never_waits_for_the_thread():
    part, count = SlowToFail(), 20_000
    exchange = BackgroundExchange([part], lambda: Deadline(60))
    adding = threading.Thread(
        target=lambda: [exchange.add(0, Call(b"")) for _ in range(count)], daemon=True
    )
    adding.start()
    adding.join(20)
    part.is_refused.set()
    assert len(part.calls) == count
    exchange.stop()
    assert str(exchange.failure) == "refused"
