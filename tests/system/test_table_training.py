"""Training rows on real shards, against PyTorch and against plain arithmetic."""

import itertools

import numpy as np
import pytest
import torch

from pserver_optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    DelayedNesterov,
    Ftrl,
    Lion,
    NAdam,
    RMSprop,
    StepDecay,
    Sum,
)
from tests.support.harness import TRANSPORTS, Cluster, in_threads, join
from trainer_client import Client, PServerError, Rows

DIM = 5
NAMES = (f"table {number}" for number in itertools.count())


@pytest.fixture(scope="module")
def jobs():
    """Async jobs by their number of shards, with a dense parameter for each rule."""
    with Cluster(1, device="cpu") as one, Cluster(3, device="cpu") as three:
        for cluster in (one, three):
            with Client(cluster.address) as client:
                client.init_param("dense", np.zeros(3, np.float32), Sum())
                for name, rule in RULES.items():
                    client.init_param(name, np.ones((4, DIM), np.float32), rule)
                client.finish_init_params()
        yield {1: one, 3: three}


@pytest.fixture
def ps(jobs, connect):
    return connect(jobs[3])


@pytest.fixture
def name():
    return next(NAMES)


def raw_ids(count, seed=0):
    return np.random.default_rng(seed).integers(-(2**63), 2**63 - 1, count)


RULES = {
    "momentum": SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "scheduled": SGD(lr=0.1, schedule=StepDecay(2, 0.5)),
    "rmsprop": RMSprop(lr=0.1, centered=True, momentum=0.5),
    "adadelta": Adadelta(),
    "adamw": AdamW(lr=0.1, amsgrad=True),
    "adagrad": Adagrad(lr=0.1, initial_accumulator_value=0.5),
    "nadam": NAdam(lr=0.1),
    "lion": Lion(lr=0.1, weight_decay=0.1),
    "ftrl": Ftrl(),
    "delayed": DelayedNesterov(0.5, 0.9, 4),
    "sum": Sum(),
}


@pytest.mark.mostly_extended
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    "ours, theirs, settings",
    [
        (SGD, torch.optim.SGD, {"lr": 0.3}),
        (Adagrad, torch.optim.Adagrad, {"lr": 0.3, "lr_decay": 0.1}),
        (Adam, torch.optim.SparseAdam, {"lr": 0.3, "eps": 0.01}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_rows_match_a_sparse_torch_embedding(jobs, connect, name, shards, ours, theirs, settings):
    ps, keys, rng = connect(jobs[shards]), raw_ids(40), np.random.default_rng(1)
    ps.init_table(name, DIM, ours(**settings), init_std=1)
    first = torch.tensor(ps.get_rows(name, keys, create=False))
    embedding = torch.nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True)
    optimizer = theirs(embedding.parameters(), **settings)
    for step in range(30):
        # Batches of one id leave shards out, whose step counts must advance all the same.
        batch = rng.integers(0, 35, (4, 6) if step % 2 else (1,))
        target = rng.standard_normal((*batch.shape, DIM)).astype(np.float32)
        optimizer.zero_grad()
        ((embedding(torch.tensor(batch)) - torch.tensor(target)) ** 2 / 8).sum().backward()
        optimizer.step()
        rows = ps.get_rows(name, keys[batch])
        ps.send_grads({name: Rows(keys[batch], (rows - target) / 4)})
    trained = ps.get_rows(name, keys)
    np.testing.assert_allclose(trained, embedding.weight.detach(), atol=2e-5)
    assert (trained[35:] == first[35:].numpy()).all()
    assert (trained[:35] != first[:35].numpy()).all()


@pytest.mark.extended
@pytest.mark.parametrize("rule", RULES)
def test_rows_that_are_always_pushed_follow_the_dense_rule(ps, name, rule):
    ids, rng = raw_ids(4), np.random.default_rng(2)
    ps.init_table(name, DIM, RULES[rule])
    ps.set_rows(name, ids, np.ones((4, DIM)))
    for _ in range(6):
        gradient = rng.standard_normal((4, DIM))
        dense = ps.step({rule: gradient, name: Rows(ids, gradient)})[rule]
    np.testing.assert_allclose(ps.get_rows(name, ids), dense, atol=1e-5)
    assert (dense != 1).all()


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_batches_larger_than_a_frame_or_empty_travel(jobs, connect, name, transport, shards):
    ps, ids = connect(jobs[shards], transport=transport), raw_ids(30_000).reshape(100, 300)
    values = np.random.default_rng(3).integers(-99, 99, (100, 300, 64)).astype(np.float32)
    ps.init_table(name, 64, Sum())
    ps.set_rows(name, ids, values)
    before = ps.get_params("dense")["dense"]
    after = ps.step({name: Rows(ids.T, values.transpose(1, 0, 2)), "dense": np.ones(3)})["dense"]
    ps.send_grads({name: Rows([], [])})
    ps.set_rows(name, np.empty((0, 2), int), np.empty((0, 2, 64)))
    assert (ps.get_rows(name, ids) == 2 * values).all() and (after == before + 1).all()
    assert ps.get_rows(name, []).shape == (0, 64)
    assert (ps.get_rows(name, int(ids[3, 4])) == 2 * values[3, 4]).all()


@pytest.mark.parametrize("compression", ["float16", "bfloat16"])
def test_compression_rounds_row_gradients_only(jobs, connect, name, compression):
    ps, ids = connect(jobs[3], compression=compression), raw_ids(50)
    values = np.random.default_rng(4).standard_normal((50, DIM)).astype(np.float32)
    ps.init_table(name, DIM, Sum())
    ps.set_rows(name, ids, values)
    ps.send_grads({name: Rows(ids, values)})
    assert (ps.get_rows(name, ids) == values + values.astype(compression).astype("f4")).all()
    with pytest.raises(ValueError, match=f"too large for {compression}"):
        ps.send_grads({name: Rows([1], np.full((1, DIM), 3.4e38))})


def test_lr_and_settings_reach_tables_by_name(ps):
    a, b = next(NAMES), next(NAMES)
    for table in (a, b):
        ps.init_table(table, 1, SGD(lr=1), init_std=0)
    ps.send_grads({b: Rows([7], [[1]]), a: Rows([7], [[1]])}, lr=2, settings={b: {"lr": 5}})
    ps.send_grads({a: Rows([7], [[1]])})
    assert (ps.get_rows(a, 7), ps.get_rows(b, 7)) == (-3, -5)
    with pytest.raises(ValueError, match=f"table {a}: SGD has no numeric setting 'eps'"):
        ps.send_grads({a: Rows([7], [[1]])}, settings={a: {"eps": 1}})


def test_first_values_depend_on_seed_and_id_alone(jobs, connect, name):
    one, three, ids = connect(jobs[1]), connect(jobs[3]), np.arange(20_000)
    for ps in (one, three):
        ps.init_table(name, 8, SGD(), init_std=2)
    rows = one.get_rows(name, ids)
    assert (three.get_rows(name, ids[::-1], create=False)[::-1] == rows).all()
    assert (three.get_rows(name, ids[::-1])[::-1] == rows).all()
    assert abs(rows.mean()) < 0.02 and abs(rows.std() - 2) < 0.02
    assert abs((abs(rows) > 2 * 1.96).mean() - 0.05) < 0.003
    neighbours = np.corrcoef(np.hstack([rows[:-1], rows[1:]]).T)
    assert abs(neighbours - np.eye(16)).max() < 0.03
    other, seeded, twin = next(NAMES), next(NAMES), next(NAMES)
    for table, seed in ((other, None), (seeded, 2**64 - 1), (twin, 2**64 - 1)):
        one.init_table(table, 8, SGD(), init_std=2, seed=seed)
    assert (one.get_rows(other, ids[:9]) != rows[:9]).all()
    assert (one.get_rows(seeded, ids[:9]) == one.get_rows(twin, ids[:9])).all()


def test_ids_of_every_integer_type_name_the_same_rows(ps, name):
    ps.init_table(name, 1, None)
    ps.set_rows(name, [0, -1, 2**63 - 1, -(2**63), 0], [[9], [2], [3], [4], [1]])
    assert ps.get_rows(name, [0, 2**64 - 1, 2**63 - 1, 2**63]).ravel().tolist() == [1, 2, 3, 4]
    assert ps.get_rows(name, np.array([-1, 0], np.int8)).ravel().tolist() == [2, 1]
    assert ps.get_rows(name, torch.tensor([[-1], [0]])).tolist() == [[[2]], [[1]]]


@pytest.mark.parametrize(
    "ids, values, message",
    [
        ([1.0, 2.0], np.ones((2, DIM)), "must be 64-bit integers, not float64"),
        ([True, False], np.ones((2, DIM)), "must be 64-bit integers, not bool"),
        ([1, 2**64], np.ones((2, DIM)), "the ids for table"),
        ([1, 2], np.ones((2, DIM + 1)), r"must have shape \(2, 5\).* not \(2, 6\)"),
        ([1, 2], np.ones((3, DIM)), r"must have shape \(2, 5\)"),
        ([1, 2], [[1] * DIM, [np.nan] * DIM], "must be finite, but has NaN"),
        ([1, 2], np.full((2, DIM), 1e300), "which float32 cannot hold"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(ps, name, ids, values, message):
    ps.init_table(name, DIM, Sum(), init_std=0)
    before = ps.get_params("dense")
    with pytest.raises(ValueError, match=message):
        ps.send_grads({"dense": np.ones(3), name: Rows(ids, values)})
    with pytest.raises(ValueError, match=message):
        ps.set_rows(name, ids, values)
    after = ps.get_params("dense")
    assert after.version == before.version and (after["dense"] == before["dense"]).all()
    assert not ps.get_rows(name, [0, 1, 2]).any()


def test_mistaken_names_and_settings_are_explained(ps, jobs, connect, name):
    ps.init_table(name, 3, None, max_rows=9)
    other = connect(jobs[3])
    other.init_table(name, np.int64(3), None, max_rows=9)
    with pytest.raises(ValueError, match="exists with dim=3, not 4; max_rows=9, not None"):
        other.init_table(name, 4, None)
    with pytest.raises(ValueError, match="dense is a parameter"):
        ps.init_table("dense", 3, None)
    with pytest.raises(KeyError, match="table: nothing does not exist"):
        ps.get_rows("nothing", [1])
    with pytest.raises(KeyError, match="table: dense does not exist"):
        ps.send_grads({"dense": Rows([1], np.ones((1, 3)))})
    with pytest.raises(ValueError, match="its gradient must be Rows"):
        ps.send_grads({name: np.ones((1, 3))})
    with pytest.raises(ValueError, match=r"has no optimizer.*use set_rows"):
        ps.send_grads({name: Rows([1], np.ones((1, 3)))})
    for bad in (
        {"dim": 0},
        {"dim": 2.5},
        {"optimizer": "adam"},
        {"init_std": float("nan")},
        {"seed": -1},
        {"max_rows": 2},
        {"min_count": 0},
    ):
        with pytest.raises(ValueError, match=f"table new: {next(iter(bad))} must"):
            ps.init_table("new", **{"dim": 3, "optimizer": None} | bad)


def test_a_push_past_the_frame_limit_or_into_its_own_rows_is_refused(jobs, connect, name):
    ps = connect(jobs[1])
    ps.init_table(name, 1024, Sum(), init_std=0)
    version = ps.get_params([]).version
    values = np.zeros((1 << 16, 1024), np.float32)
    with pytest.raises(PServerError, match="65536 rows for one shard in one push"):
        ps.send_grads({name: Rows(np.arange(1 << 16), values)})
    with pytest.raises(ValueError, match="overlaps"):
        ps.step({name: Rows([1], values[:1])}, out={"dense": values[0, :3]})
    assert ps.get_params([]).version == version


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_large_call_evicts_no_row_that_it_names(jobs, connect, name, transport):
    ps, old = connect(jobs[1], transport=transport), np.arange(2000)
    ps.init_table(name, 1024, Sum(), init_std=0, max_rows=len(old))
    ps.set_rows(name, old, np.ones((len(old), 1024)))
    rows = ps.get_rows(name, np.r_[5000:5900, old[:900]])  # the new ids first, and then the oldest
    assert (rows[:900] == 0).all() and (rows[900:] == 1).all()


def test_async_trainers_lose_no_row_update(jobs, connect, name):
    def train(rank):
        ps = connect(jobs[3], transport=TRANSPORTS[rank])
        ps.init_table(name, 2, Sum(), init_std=0)
        batches = np.random.default_rng(rank).integers(0, 3000, (40, 200))
        for batch in batches:
            ps.send_grads({name: Rows(batch, np.ones((200, 2)))})
        return np.bincount(batches.ravel(), minlength=3000)

    expected = sum(in_threads(train, 3))
    assert (connect(jobs[3]).get_rows(name, np.arange(3000)) == expected[:, None]).all()


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sync_round_of_tables_alone_takes_the_weighted_mean(start_cluster, connect):
    cluster, keys, weights = start_cluster(2), raw_ids(12), [1.0, 3.0, 4.0]
    rng = np.random.default_rng(5)
    batches, gradients = rng.integers(0, 12, (10, 3, 6)), rng.standard_normal((10, 3, 6, DIM))

    def pushes_rows(step, rank):
        return (step + rank) % 4 != 0

    def train(rank):
        ps = connect(cluster, transport=TRANSPORTS[rank])
        ps.init_table("t", DIM, Adagrad(lr=0.5), init_std=0)
        join(ps, {}, mode="sync", trainers=3)
        seen = []
        for step in range(10):
            rows = Rows(keys[batches[step, rank]], gradients[step, rank])
            ps.send_grads({"t": rows} if pushes_rows(step, rank) else {}, weight=weights[rank])
            seen.append(ps.get_rows("t", keys))
        return seen

    seen = in_threads(train, 3)
    table = torch.zeros(12, DIM, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adagrad([table], lr=0.5)
    for step in range(10):
        mean = np.zeros((12, DIM))
        for rank in range(3):
            if pushes_rows(step, rank):
                np.add.at(mean, batches[step, rank], gradients[step, rank] * weights[rank] / 8)
        table.grad = torch.tensor(mean)
        optimizer.step()
        for rank in range(3):
            np.testing.assert_allclose(seen[rank][step], table.detach(), atol=1e-5)


@pytest.mark.extended
def test_an_initialisers_tables_go_with_it(start_cluster, connect):
    cluster = start_cluster(2)
    early, first, second = connect(cluster), connect(cluster), connect(cluster)
    early.init_table("early", 1, Sum(), init_std=0)
    early.set_rows("early", [1, 2, 3], np.ones((3, 1)))
    assert first.begin_init_params(mode="ssp", staleness=1)
    first.init_table("t", 1, Sum(), init_std=0)
    first.set_rows("t", np.arange(9), np.ones((9, 1)))
    assert first.get_rows("t", np.arange(9)).all()
    with pytest.raises(ValueError, match="t is a table"):
        first.init_param("t", np.ones(2))
    first.close()
    assert second.begin_init_params(mode="ssp", staleness=1)
    second.init_table("t", 2, Sum(), init_std=0)
    second.set_rows("t", [4], [[5, 6]])
    second.finish_init_params()
    second.send_grads({"t": Rows([4], [[1, 1]]), "early": Rows([1], [[1]])})
    assert early.get_rows("t", np.arange(9)).sum(axis=0).tolist() == [6, 7]
    assert early.get_rows("early", [1, 2, 3]).ravel().tolist() == [2, 1, 1]
