"""Finite gradients that overflow on a shard reach the trainers as warnings."""

import numpy as np
import pytest

from pserver.storage.overflows import MAX_NAMED
from pserver_optimizers import SGD, Adagrad, Adam, Sum
from tests.support.harness import in_threads, join, shard_status
from tests.support.tools import require_opencl
from trainer_client import PServerWarning, Rows

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")


def test_each_overflow_is_named_once_until_its_parameter_is_set(start_cluster, connect):
    cluster, zeros = start_cluster(1), np.zeros(3, np.float32)
    params = {"calm": zeros, "w": zeros, "n": np.int8(100), "half": np.float16(6e4)}
    rules = {"calm": Adam(), "w": Adam(), "n": Sum(), "half": SGD(1)}
    ps = join(connect(cluster), params, rules)
    for name, gradient, text in [
        ("w", np.float32([0, 0, 1e30]), "the exp_avg_sq of parameter w has overflowed"),
        ("n", np.int8(100), "parameter n has overflowed int8 and wrapped around"),
        ("half", np.float16(-6e4), "parameter half has overflowed"),
    ]:
        with pytest.warns(PServerWarning, match=text) as caught:
            ps.send_grads({"calm": zeros + 1, name: gradient})
        assert len(caught) == 1
    ps.send_grads({"w": zeros})
    assert len(shard_status(cluster.address).warnings) == 3

    ps.set_params({"n": np.int8(100), "half": np.float16(0)})
    assert len(shard_status(cluster.address).warnings) == 1
    ps.send_grads({"n": np.int8(27)})
    with pytest.warns(PServerWarning, match="parameter n has overflowed"):
        ps.send_grads({"n": np.int8(1)})


def test_every_trainer_hears_of_a_sum_that_overflows_but_a_mean_does_not(start_cluster, connect):
    cluster, huge = start_cluster(1), np.float32(3e38)
    params, rules = {"mean": 0 * huge, "sum": 0 * huge}, {"mean": SGD(1), "sum": Sum()}
    clients = in_threads(lambda _: join(connect(cluster), params, rules, trainers=2), 2)
    assert in_threads(lambda n: clients[n].step({"mean": huge})["mean"], 2) == [-huge] * 2
    with pytest.warns(PServerWarning, match="parameter sum has overflowed") as caught:
        in_threads(lambda n: clients[n].step({"sum": huge}), 2)
    assert len(caught) == 2


def test_rows_that_overflow_are_named_and_warnings_stay_few(start_cluster, connect):
    cluster, names = start_cluster(1), [f"w{n}" for n in range(50)]
    ps = join(connect(cluster), dict.fromkeys(names, np.float32(0)), Adagrad())
    ps.init_table("sums", 1, Sum())
    ps.init_table("squares", 1, Adagrad())
    with pytest.warns(PServerWarning, match="row 7 of table sums has overflowed"):
        ps.send_grads({"sums": Rows([5, 7, 7], np.full((3, 1), 3e38, np.float32))})
    with pytest.warns(PServerWarning, match="row -9 of table squares has overflowed"):
        ps.send_grads({"squares": Rows([5, -9], np.float32([[1], [1e30]]))})
    with pytest.warns(PServerWarning) as caught:
        ps.send_grads(dict.fromkeys(names, np.float32(1e30)))
    assert "more have overflowed" in str(caught[-1].message)
    assert len(shard_status(cluster.address).warnings) == MAX_NAMED + 1


def test_a_push_to_an_accelerator_is_reported_by_the_next_pull(start_cluster, connect):
    require_opencl()
    ps = join(connect(start_cluster(1, device="opencl")), {"w": np.float32(0)}, Adagrad())
    with pytest.warns(PServerWarning, match="the sum of parameter w has overflowed"):
        ps.send_grads({"w": np.float32(1e30)})
        ps.get_params()
