"""Every change passes through the journal, in an order that a second shard can repeat."""

import copy
import threading

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.tables.group import TableGroup
from pserver_optimizers import Adagrad, Adam
from tests.support.harness import in_threads, join
from tests.support.in_process import empty_shard, served
from trainer_client import Rows


def replay(change, twin):
    """Repeat a change on `twin`, from copies, since the arguments are about to be used up."""
    target, arguments = change.target, change.arguments
    if change.action == "put":
        twin.tables.put(arguments[0], twin.tables.build(arguments[0]))
        return
    if target.kind == "load":  # "replace" brings its rows
        return
    if hasattr(target, "blocks"):
        own = twin.model.slabs[twin.model.home(target.blocks[0])[0]]
    elif hasattr(target, "tables"):
        own = TableGroup([twin.tables.get(table.spec.name) for table in target.tables])
    else:
        own = twin.tables.get(target.spec.name)
    if change.action == "replace":
        rows, (given,) = own.new_rows(Budget()), arguments
        ids, records, *_ = given.copy(np.arange(len(given)), 1, 0)
        own.fill(rows, ids, records[:, 0].copy())
        own.replace(rows)
    else:
        getattr(own, change.action)(*copy.deepcopy(arguments))


def contents(ps):
    state = ps.get_state()
    arrays = [*ps.get_params().values(), *(v for slots in state.values() for v in slots.values())]
    return [*arrays, ps.get_rows("t", np.arange(40), create=False)]


def test_a_reader_can_repeat_all_that_concurrent_clients_change(stack, connect, tmp_path):
    shard, twin, changes = empty_shard(), empty_shard(), []
    values = {"a": np.zeros(5, np.float32), "b": np.zeros(5, np.float64)}
    ps, copied = (connect(stack.enter_context(served(each))) for each in (shard, twin))
    for client in (ps, copied):
        join(client, values, Adam(lr=0.1), mode="async")
    first = shard.journal.count + 1
    shard.journal.readers += [changes.append, lambda change: replay(change, twin)]
    ps.init_table("t", 2, Adagrad(lr=1), max_rows=20)
    ps.set_rows("t", [1, 2], np.ones((2, 2)))
    ps.save_model(tmp_path / "model")

    def work(seed):
        client, rng = connect(ps.status()["shards"][0]["address"]), np.random.default_rng(seed)
        for step in range(30):
            ids, rows = rng.integers(0, 40, 4), rng.random((4, 2))
            client.step({"a": rng.random(5), "b": rng.random(5), "t": Rows(ids, rows)})
            client.get_rows("t", rng.integers(0, 40, 2))
            if step == 5:
                client.load_model(tmp_path / "model")
            if step % 10 == 0:
                client.set_params({"a": rng.random(5)})
                client.set_state({"b": {"exp_avg": rng.random(5)}})
                client.set_rows("t", ids, rows)
                client.delete_rows("t", rng.integers(0, 40, 4))
                client.alter_table("t", max_rows=20 - step // 2)

    in_threads(work, 3)
    np.testing.assert_equal(contents(copied), contents(ps))
    assert {change.action for change in changes} >= {
        "put",
        "apply",
        "replace",
        "use",
        "write",
        "delete",
        "alter",
    }
    assert sorted(change.number for change in changes) == [*range(first, shard.journal.count + 1)]


def test_a_change_to_one_slab_does_not_wait_for_another(stack, connect):
    shard, entered, release = empty_shard(), threading.Event(), threading.Event()
    address = stack.enter_context(served(shard))
    ps = join(connect(address), {"a": np.float32(0), "b": np.float64(0)}, mode="async")

    def hold_up_a(change):
        if change.target.spec.name == "a":
            entered.set()
            release.wait(30)

    shard.journal.readers.append(hold_up_a)
    writer = threading.Thread(target=connect(address).set_params, args=({"a": 1},))
    writer.start()
    assert entered.wait(30)
    ps.set_params({"b": 2})
    assert ps.get_params("b")["b"] == 2 and writer.is_alive()
    release.set()
    writer.join()
    assert ps.get_params("a")["a"] == 1
