"""Overlap cuts slabs into parts and leaves out zeros, and the weights stay the plain step's."""

import numpy as np
import pytest

from pserver_optimizers import AdamW
from tests.support.harness import in_threads, join, random_arrays, wait_for
from tests.support.in_process import empty_shard, served
from trainer_client import adapters
from trainer_client.operations.forecast import Forecast

# One slab holds them all. Backward makes their gradients in the order of FINISHED.
SHAPES = {"a": (20_000,), "b": (30_001,), "c": (40_000,), "d": (3,), "words": (2100, 67)}
FINISHED = ["c", "a", "d", "b", "words"]
BYTES = 4 * sum(np.prod(shape) for shape in SHAPES.values())


def gradients(step, rank, names=FINISHED):
    arrays = random_arrays(SHAPES, seed=1 + 2 * step + rank)
    arrays["words"][np.arange(2100) % 50 != step + rank] = 0
    return {name: arrays[name] for name in names}


class Trainer:
    def __init__(self, client, overlap):
        self.client = join(client, random_arrays(SHAPES, seed=0), AdamW(lr=0.1))
        self.forecast, self.redone = Forecast() if overlap else None, []

    def backward(self, grads):
        if forecast := self.forecast:
            if not forecast.finished:
                adapters.begin_early(self.client, forecast, None)
            for name, gradient in grads.items():
                forecast.finished[name] = None
                if forecast.early:
                    adapters.offer_early(self.client, forecast.early, name, gradient)

    def step(self, grads, limit=None):
        early = self.forecast and self.forecast.early
        options = {"weight": 1, "settings": None, "max_grad_norm": limit}
        params = adapters.step(self.client, grads, None, forecast=self.forecast, **options)
        self.redone.append(early and bool(early.redone))
        return params

    def train(self, grads, limit=None):
        self.backward(grads)
        return self.step(grads, limit)

    def await_replies(self, count):
        wait_for(lambda: self.forecast.early._exchange.parts[0]._answered == count)

    def traffic(self):
        (shard,) = self.client.status()["shards"]
        return np.array([shard["received_bytes"], shard["sent_bytes"]])


@pytest.fixture
def start_shard(stack):
    return lambda: stack.enter_context(served(empty_shard(memory=1 << 24)))


@pytest.mark.parametrize(
    ("transport", "compression", "limit"),
    [("auto", None, None), ("auto", "int8", 1e9), ("auto", None, 1), ("grpc", "float16", None)],
)
@pytest.mark.parametrize("second_names", [FINISHED, ["c", "words"]], ids=["alike", "fewer"])
def test_weights_are_the_plain_steps(
    start_shard, connect, transport, compression, limit, second_names
):
    def run(overlap):
        cluster = start_shard()
        trainers = [
            Trainer(connect(cluster, transport=transport, compression=compression), overlap)
            for _ in range(2)
        ]

        def loop(rank):
            names = second_names if rank else FINISHED
            return [trainers[rank].train(gradients(step, rank, names), limit) for step in range(4)]

        return in_threads(loop, 2), trainers[0].redone

    (plain, _), (overlapped, redone) = run(False), run(True)
    np.testing.assert_equal(overlapped, plain)
    assert redone == [None, second_names != FINISHED, False, False]


def test_parts_leave_in_time_without_zeros_and_the_weights_come_once(start_cluster, connect):
    trainer = Trainer(connect(start_cluster(1)), overlap=True)
    trainer.train(gradients(0, 0))
    before, grads = trainer.traffic(), gradients(1, 0)
    for name, replies in zip(FINISHED, [1, 1, 2, 3, 5], strict=True):
        trainer.backward({name: grads[name]})
        trainer.await_replies(replies)
    trainer.step(grads)
    received, sent = trainer.traffic() - before
    assert received < BYTES - 0.9 * grads["words"].nbytes and sent == BYTES


@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_write_between_two_parts_voids_the_earlier_preview(start_shard, connect, compression):
    def run(overlap):
        cluster, grads = start_shard(), gradients(1, 0)
        trainer = Trainer(connect(cluster, compression=compression), overlap)
        trainer.train(gradients(0, 0))
        trainer.backward({"c": grads["c"]})
        if overlap:
            trainer.await_replies(1)
        connect(cluster).set_params({"c": np.full(SHAPES["c"], 100.0)})
        trainer.backward({name: grads[name] for name in FINISHED[1:]})
        params = trainer.step(grads)
        assert not trainer.redone[-1]
        return params

    np.testing.assert_equal(run(True), run(False))
