"""A trial's frames, sent to a shard with no client in between."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pserver.storage.slab import Slab
from pserver_optimizers import Adam, Sum
from pserver_proto import lane_pb2, model_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from tests.support.harness import join
from tests.support.in_process import VALUES, InProcess, served

BLOCKS = {"slab": 1, "spans": [{"end": 1}], "dtype": model_pb2.FLOAT32}
SPARSE = VALUES.ljust(256, b"\0") + b"\1"


@pytest.fixture
def job(stack, connect):
    """A sync shard, and the identities of its two trainers."""
    shard, params = InProcess(False), {"n": np.int64(0), "w": np.zeros((2, 3), np.float32)}
    address = stack.enter_context(served(shard.shard))
    clients = [join(connect(address), params, {"n": Sum(), "w": Adam()}) for _ in range(2)]
    return shard, [client._trainer.first_heartbeater.trainer for client in clients]


def trial(trainer, gradient=None, read=None, **push):
    push = {"weight": 1, "phase": "TRIAL", "attempt": 1, "order": [1, 0], "slabs": [0]} | push
    return lane_pb2.Request(
        header={"trainer": trainer, "boot": "b", "push": push},
        gradient=BLOCKS | (gradient or {}),
        read=BLOCKS | (read or {}),
        held={},
    ).SerializeToString()


@pytest.mark.parametrize(
    ("fields", "payload", "reason"),
    [
        ({"order": [0]}, VALUES, "a number for each block"),
        ({"phase": "PLAIN", "attempt": 0}, VALUES, "only a trial has an order"),
        ({"order": [0, 0]}, VALUES, "exactly one slab"),
        ({"slabs": [0, 2]}, VALUES, "exactly one slab"),
        ({"slabs": [1]}, VALUES, "not the push's next"),
        ({"gradient": {"sparse": True}}, SPARSE[1:], "do not fit its runs"),
        ({"gradient": {"sparse": True}}, b"", "do not fit its runs"),
        ({"gradient": {"sparse": True, "int8": True}}, SPARSE, "no sparse form"),
        ({"read": {"sparse": True}}, VALUES, "no sparse form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_trial_is_refused(job, fields, payload, reason):
    shard, trainers = job
    error = shard.answer(trial(trainers[0], **fields), payload)
    assert error.code == InvalidArgumentError.code and reason in error.message


def test_a_lane_keeps_its_buffer_while_a_discarded_trial_writes_to_it(job, monkeypatch):
    (shard, trainers), average, averagers = job, Slab.average, []
    has_begun, may_end, own = threading.Event(), threading.Event(), threading.local()

    def slow_average(*arguments, **options):
        averagers.append(own.trainer)
        has_begun.set()
        assert may_end.wait(30)
        return average(*arguments, **options)

    def send(trainer):
        own.trainer = trainer
        return shard.answer(trial(trainer), np.ones(6, np.float32).tobytes())

    monkeypatch.setattr(Slab, "average", slow_average)
    with ThreadPoolExecutor() as pool:
        replies = {trainer: pool.submit(send, trainer) for trainer in trainers}
        assert has_begun.wait(30)
        shard.call("Leave", pb.LeaveRequest(trainer=averagers[0]))
        del replies[averagers[0]]
        (waiting,) = replies.values()
        try:
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        finally:
            may_end.set()
        assert not waiting.result().code
