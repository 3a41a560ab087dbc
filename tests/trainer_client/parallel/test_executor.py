import math
import subprocess
import sys
import threading

import numpy as np
import pytest

from pserver_optimizers import SGD, Sum
from tests.support.harness import in_threads, join
from trainer_client import Rows
from trainer_client.parallel.executor import ParallelExecutor

FIRST = {"w": np.linspace(-1, 1, 4), "rows": np.zeros((), np.int64), "mass": np.zeros(())}
RULES = {"w": SGD(lr=0.1, momentum=0.5), "rows": Sum(), "mass": Sum()}


def least_squares(params, inputs, targets):
    error = inputs @ params["w"] - targets
    grads = {"w": 2 * inputs.T @ error / len(error), "rows": len(error), "mass": 0.5 * len(error)}
    return (error**2).mean(), grads


def data(step, rows):
    values = np.random.default_rng(step).standard_normal((rows, 5))
    return values[:, :4], values[:, 4]


def replay(batches):
    w, velocity = FIRST["w"], 0
    for batch in batches:
        velocity = 0.5 * velocity + least_squares({"w": w}, *batch)[1]["w"]
        w = w - 0.1 * velocity
    return w


def test_two_trainers_of_two_replicas_equal_one_process(start_cluster, connect):
    cluster = start_cluster(2)
    # How many of 12 rows the first trainer takes: odd parts, fewer rows than replicas, and none.
    cuts = [5, 7, 1, 0, 12] * 4

    def run(rank):
        client = join(connect(cluster), FIRST, RULES, trainers=2)
        with ParallelExecutor(client, least_squares, replicas=2) as executor:
            for step, cut in enumerate(cuts):
                own = [a[cut:] if rank else a[:cut] for a in data(step, 12)]
                expected = least_squares(executor.params, *own)[0] if len(own[0]) else math.nan
                assert executor.step(*own) == pytest.approx(expected, nan_ok=True)
            assert list(executor.timings) == ["split", "compute", "reduce", "update"]
            assert min(executor.timings.values()) >= 0
            return executor.params

    for params in in_threads(run, 2):
        np.testing.assert_allclose(params["w"], replay(data(s, 12) for s in range(20)), atol=1e-12)
        assert (params.version, params["rows"], params["mass"]) == (20, 240, 120)


@pytest.fixture
def client(start_cluster, connect):
    return join(connect(start_cluster(1)), FIRST, RULES)


def test_replicas_share_the_weights_and_their_order_changes_nothing(client):
    results = []
    for order in ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 0, 3, 1]):
        turns = [threading.Event() for _ in range(6)]

        def in_turn(params, batch, tag, order=order, turns=turns):
            assert np.shares_memory(params["w"], executor.params["w"])
            assert not params["w"].flags.writeable
            assert tag == "passed on"
            place = order.index(batch["replica"][0])
            assert turns[place].wait(30)
            turns[place + 1].set()
            return least_squares(params, *batch["data"])

        client.set_params(FIRST)
        client.set_state({"w": {"momentum_buffer": np.zeros(4)}})
        turns[0].set()
        with ParallelExecutor(client, in_turn, replicas=5) as executor:
            executor.step({"data": data(0, 9), "replica": [0, 0, 1, 1, 2, 2, 3, 3, 4]}, "passed on")
            results.append(executor.params["w"].tolist())
    assert results[0] == results[1] == results[2]
    np.testing.assert_allclose(results[0], replay([data(0, 9)]))


def test_a_step_starts_from_what_the_client_has_written(client, tmp_path):
    client.save_model(tmp_path / "first")
    with ParallelExecutor(client, least_squares, replicas=2) as executor:
        for write in (
            lambda: client.set_params({"w": np.ones(4)}),
            lambda: client.load_model(tmp_path / "first"),
            lambda: client.send_grads({"w": np.ones(4)}),
        ):
            write()
            expected, _ = least_squares(client.get_params(), *data(0, 6))
            assert executor.step(*data(0, 6)) == pytest.approx(expected)
        client.get_params = None  # other steps need no pull of their own
        executor.step(*data(0, 6))


def test_a_step_starts_from_a_master_copy_that_the_client_has_set(start_cluster, connect):
    ps = join(connect(start_cluster(1)), {"w": np.zeros(1, np.float16)}, SGD())
    with ParallelExecutor(ps, lambda params, _: (params["w"][0], {}), replicas=1) as executor:
        ps.set_state({"w": {"master": [5]}})
        assert executor.step(np.zeros(1)) == 5


def test_rows_are_weighted_like_dense_gradients(client):
    client.init_table("means", 1, SGD(lr=1), init_std=0)
    client.init_table("counts", 1, Sum(), init_std=0)

    def count(params, ids):
        ones = np.ones((len(ids), 1))
        return 0.0, {"means": Rows(ids, ones / len(ids)), "counts": Rows(ids, ones)}

    with ParallelExecutor(client, count, replicas=3) as executor:
        executor.step(np.array([7, 8, 7, 7, 9]))
    np.testing.assert_allclose(client.get_rows("means", [7, 8, 9])[:, 0], [-0.6, -0.2, -0.2], 1e-6)
    assert client.get_rows("counts", [7, 8, 9])[:, 0].tolist() == [3, 1, 1]


def test_a_failure_reaches_the_caller_and_nothing_is_pushed(client):
    def fussy(params, inputs, targets):
        if len(inputs) == 2:
            raise ZeroDivisionError("two rows")
        if len(inputs) == 4:
            return 0.0, {"w": np.ones(1)}
        return {} if len(inputs) == 6 else least_squares(params, inputs, targets)

    with ParallelExecutor(client, fussy, replicas=2) as executor:
        with pytest.raises(ZeroDivisionError, match="replica 1; nothing was pushed"):
            executor.step(*data(0, 5))
        for batch, message in [
            (data(0, 9), r"its gradient has shape \(1,\)"),
            (data(0, 12), "must return .loss, gradients by name."),
            ((np.ones((3, 4)), np.ones(2)), "have 2 and 3 rows"),
            ((), "are missing"),
        ]:
            with pytest.raises(ValueError, match=message):
                executor.step(*batch)
        assert client.get_params().version == 0
        executor.step(*data(0, 6))
        np.testing.assert_allclose(client.get_params()["w"], replay([data(0, 6)]))
    with pytest.raises(Exception, match="the executor is closed"):
        executor.step(*data(0, 6))
    with pytest.raises(ValueError, match="replicas must be"):
        ParallelExecutor(client, fussy, replicas=0)
    with pytest.raises(ValueError, match="a GPU for each replica"):
        ParallelExecutor(client, fussy, replicas=99, use_cuda=True)
    with pytest.raises(ValueError, match="a Client or a DistributedOptimizer"):
        ParallelExecutor("localhost", fussy)


@pytest.mark.gpu
def test_one_replica_for_each_gpu(request):
    if not pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("needs a GPU")
    with ParallelExecutor(request.getfixturevalue("client"), least_squares, use_cuda=True) as gpus:
        gpus.step(*data(0, 9))
    np.testing.assert_allclose(gpus.params["w"], replay([data(0, 9)]))


def test_importing_it_loads_no_framework():
    code = "import sys, trainer_client; print({'torch', 'jax', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
