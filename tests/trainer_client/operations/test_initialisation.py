import numpy as np
import pytest
from safetensors.numpy import save_file

from pserver_optimizers import SGD, Adam, Sum
from tests.support.harness import in_threads, join, random_arrays, shard_status
from trainer_client import PServerError


def test_one_trainer_is_elected_and_all_see_its_values(start_cluster, connect):
    cluster = start_cluster(3)

    def begin(index):
        ps = connect(cluster)
        if elected := ps.begin_init_params(trainers=6):
            ps.init_param("w", np.full(500_000, index))
            ps.finish_init_params()
        return elected, np.unique(ps.get_params()["w"]).tolist()

    results = in_threads(begin, 6)
    (winner,) = [index for index, (elected, _) in enumerate(results) if elected]
    assert [values for _, values in results] == [[winner]] * 6
    assert not connect(cluster).begin_init_params()


def test_before_finishing(start_cluster, connect, tmp_path):
    ps = connect(start_cluster(3))
    assert ps.begin_init_params()
    ps.init_param("w", np.ones(500_000), Adam())
    ps.init_param("w", [1.0, 2.0], SGD(lr=1))
    ps.init_param("v", np.arange(6, dtype=">i4").reshape(2, 3).T, Sum())
    with pytest.raises(PServerError, match="pserver not fully initialized"):
        ps.send_grads({"w": [1, 1]})
    for arguments, message in [
        (("n", [1, 2], SGD()), "parameter n: SGD cannot update int64"),
        (("n", [np.nan], SGD()), "parameter n.*NaN"),
        (("n", [1.0], "adam"), "parameter n: the optimizer must come from"),
        (("n", ["text"]), "parameter n must hold real numbers"),
        (("", [1.0]), "non-empty"),
        (("\ud800", [1.0]), "not valid Unicode"),
        (("x" * 1025, [1.0]), "limit is 1024"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.init_param(*arguments)
    save_file({"w": np.array([5.0, 7.0]), "v": np.ones((3, 2), "i4")}, tmp_path / "warm")
    ps.load_model(tmp_path / "warm")
    ps.finish_init_params()
    params = ps.step({"w": [1, 1]})
    assert {name: value.tolist() for name, value in params.items()} == {
        "w": [4, 6],
        "v": [[1, 1]] * 3,
    }


def test_a_job_begun_with_no_election_is_async(start_cluster, connect):
    cluster = start_cluster(2)
    ps = connect(cluster)
    ps.init_param("n", 0, Sum())
    ps.finish_init_params()
    assert ps.step({"n": 3})["n"] == 3
    assert not connect(cluster).begin_init_params(mode="async")


def test_a_dominant_tensor_is_spread_evenly(start_cluster, connect):
    cluster, values = start_cluster(4), (100 << 20) // 4
    shapes = {"embedding": (values * 9 // 10,)} | {f"layer{i}": (values // 200,) for i in range(20)}
    join(connect(cluster), random_arrays(shapes, seed=0))
    held = np.array([shard_status(shard.address).parameter_bytes for shard in cluster.shards])
    assert held.sum() == 100 << 20
    assert (abs(held / held.mean() - 1) < 0.1).all()


@pytest.mark.extended
def test_a_parameter_of_2_5_gib_goes_in_is_updated_and_comes_back(start_cluster, connect):
    rows = np.arange(5 * 1024, dtype=np.float32)[:, None] + np.zeros(1 << 17, np.float32)
    assert rows.nbytes == 2.5 * 2**30
    ps = join(connect(start_cluster(1), timeout=150), {"w": rows}, SGD(lr=0.25))
    result = ps.step({"w": rows})["w"]
    assert np.array_equal(result.min(axis=1), rows[:, 0] * 0.75)
    assert np.array_equal(result.max(axis=1), rows[:, 0] * 0.75)
