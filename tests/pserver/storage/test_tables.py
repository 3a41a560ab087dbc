"""One shard's part of a table, with no network, against a naive twin."""

import collections
import threading

import numpy as np
import pytest

from pserver.logic.round import Update
from pserver.shard.warnings import Warnings
from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.tables import snapshot as snapshots
from pserver.storage.tables import table as tables
from pserver.storage.tables.growing import Growing
from pserver.storage.tables.table import Table
from pserver_optimizers import Adagrad, Sum
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import TableSpec


def make_table(optimizer=None, *, max_rows=None, min_count=1, budget=None, place=None, dim=2):
    spec = TableSpec("t", dim, optimizer or Sum(), 0.0, 0, max_rows, min_count)
    return Table(spec, place or Place(0, 1), budget or Budget(), Overflows(Warnings()))


def read(table, ids, create=False):
    out = np.empty((len(ids), table.spec.dim), np.float32)
    (table.use if create else table.read)(np.array(ids, np.int64), out)
    return out[:, 0].tolist()


def push(table, *batches):
    """One round, in which each trainer pushes ones."""
    gradients = [
        table.gradient(
            np.array(ids, np.int64), np.ones((len(ids), table.spec.dim)), table.spec.optimizer
        )
        for ids in batches
    ]
    with table.changing("apply"):
        table.apply(Update([(1.0, gradient) for gradient in gradients], len(batches)))


def held(table, parts=1):
    return sorted(id_ for part in range(parts) for id_ in table.scan(part, parts).tolist())


class Twin:
    """The rules of admission and eviction, on dictionaries."""

    def __init__(self, max_rows, min_count):
        self.rows, self.counts = collections.OrderedDict(), collections.Counter()
        self.max_rows, self.min_count = max_rows or np.inf, min_count

    def use(self, ids, admitted):
        for id_ in ids:
            if id_ in self.rows:
                self.rows.move_to_end(id_)
        for id_ in dict.fromkeys(admitted):
            if id_ not in self.rows:
                if len(self.rows) == self.max_rows:
                    if next(iter(self.rows)) in ids:
                        break
                    self.rows.popitem(last=False)
                self.rows[id_] = 0

    def push(self, ids):
        waiting = [id_ for id_ in dict.fromkeys(ids) if id_ not in self.rows]
        self.counts.update(waiting)
        admitted = [id_ for id_ in waiting if self.counts[id_] == self.min_count]
        for id_ in admitted:
            del self.counts[id_]
        self.use(ids, admitted)
        for id_ in ids:
            if id_ in self.rows:
                self.rows[id_] += 1


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize("max_rows", [None, 1, 20, 300])
def test_a_table_does_what_its_naive_twin_does(max_rows, min_count):
    table, twin = make_table(max_rows=max_rows, min_count=min_count), Twin(max_rows, min_count)
    rng = np.random.default_rng(0)
    keys = rng.integers(-(2**63), 2**63 - 1, 1500)
    for step in range(600):
        ids = keys[(rng.random(rng.integers(0, 50)) ** 3 * len(keys)).astype(int)].tolist()
        action = rng.choice(["push", "push", "use", "read", "write"])
        if action == "push":
            push(table, ids)
            twin.push(ids)
        elif action == "write":
            ids = list(dict.fromkeys(ids))[:5]
            table.write(np.array(ids, np.int64), np.full((len(ids), 2), step, np.float32))
            twin.use(ids, ids)
            twin.rows.update({id_: step for id_ in ids if id_ in twin.rows})
        else:
            expected = [twin.rows.get(id_, 0) for id_ in ids]
            assert read(table, ids, create=action == "use") == expected
            if action == "use":
                twin.use(ids, ids if min_count == 1 else [])
        assert held(table, parts=1 << step % 5) == sorted(twin.rows)
    assert read(table, list(twin.rows)) == list(twin.rows.values())
    assert len(twin.rows) == max_rows or (max_rows is None and len(twin.rows) > 500)


def test_each_trainers_push_counts_once_towards_admission():
    table = make_table(min_count=2)
    push(table, [1, 1, 1, 2], [2, 3])
    assert held(table) == [2] and read(table, [1, 2]) == [0, 2]


def test_an_evicted_id_keeps_no_count_from_the_round_that_admitted_it():
    table = make_table(min_count=2, max_rows=1)
    push(table, [1], [1], [1])
    push(table, [2], [2])
    push(table, [1])
    assert held(table) == [2]


def test_an_id_that_a_full_shard_refused_keeps_its_count():
    budget = Budget()
    table = make_table(min_count=2, budget=budget)
    push(table, [1])
    budget.limit = budget.used
    for _ in range(2):
        with pytest.raises(ExhaustedError, match="rows to table t"):
            push(table, [1])
    budget.limit = None
    push(table, [1])
    assert read(table, [1]) == [1]


def test_admission_counts_stay_bounded_and_never_admit_early(monkeypatch):
    monkeypatch.setattr(tables, "_CANDIDATES", 1000)
    budget = Budget()
    table, used = make_table(min_count=2, budget=budget), []
    for batch in np.arange(50_000).reshape(100, 500):
        push(table, batch)
        used.append(budget.used)
    assert held(table) == [] and used[1] == used[-1] > 0
    push(table, [0, 49_999])
    assert held(table) == [49_999]


def test_an_evicted_row_loses_its_optimizer_state():
    table = make_table(Adagrad(lr=1), max_rows=1)
    for ids in ([1], [1], [2], [1]):
        push(table, ids)
    assert read(table, [1, 2]) == [-1, 0]


def test_a_stream_of_new_ids_leaves_memory_flat_and_hot_rows_in_place():
    budget, hot = Budget(), -1 - np.arange(100)
    table, used = make_table(max_rows=10_000, budget=budget), []
    for batch in np.arange(100_000).reshape(100, 1000):
        push(table, np.concatenate([batch, hot]))
        used.append((budget.used, table.rows.records.nbytes))
    assert used[10] == used[-1]
    assert read(table, hot) == [100] * 100
    assert held(table)[100:] == list(range(90_100, 100_000))


def test_a_full_shard_refuses_new_rows_and_serves_the_rest():
    budget = Budget(100_000)
    table = make_table(budget=budget)
    push(table, range(1000))
    used = budget.used
    with pytest.raises(ExhaustedError, match="adding 9000 rows to table t"):
        push(table, range(10_000))
    with pytest.raises(ExhaustedError, match="table t"):
        read(table, range(10_000), create=True)
    assert budget.used == used and read(table, range(2000)) == [1] * 1000 + [0] * 1000
    push(table, [0, 5000])
    assert read(table, [0, 5000]) == [2, 1]
    table.clear()
    assert budget.used == 0 and held(table) == []


@pytest.mark.parametrize("stride", [1, 3, 1 << 20, 1 << 44, -6])
@pytest.mark.parametrize("shards", [2, 3, 8])
def test_patterned_ids_spread_evenly_to_where_shards_expect_them(stride, shards):
    ids = np.arange(80_000) * stride
    owners = shards_of_rows(ids, shards)
    assert np.allclose(np.bincount(owners), len(ids) / shards, rtol=0.04)
    table = make_table(place=Place(1, shards))
    table.require_local(ids[owners == 1])
    with pytest.raises(InvalidArgumentError, match="does not live on shard 1"):
        table.require_local(ids[owners == 0])


@pytest.mark.parametrize("max_rows", [None, 3000])
def test_a_snapshot_has_the_rows_of_one_instant_whatever_changes(monkeypatch, max_rows):
    monkeypatch.setattr(snapshots, "_CHUNK_BYTES", 3200)
    table, rng = make_table(Adagrad(lr=1), max_rows=max_rows), np.random.default_rng(1)
    for _ in range(20):
        push(table, rng.integers(0, 4000, 500))
    before, chunks = table.rows.copy(np.arange(len(table.rows))), []
    with table.snapshots() as opened:
        while taken := table.take(opened["rows"]):
            chunks += taken
            push(table, rng.integers(0, 9000, 100))
            read(table, rng.integers(0, 9000, 50), create=True)
            table.write(rng.integers(0, 9000, 10), np.ones((10, 2), np.float32))
    order = np.argsort(np.concatenate([chunk.ids for chunk in chunks]))
    for column, expected in enumerate(before):
        if expected is not None:
            saved = np.concatenate([chunk[column] for chunk in chunks])
            assert (saved[order] == expected[np.argsort(before.ids)]).all()
    assert (table.rows.copy(np.arange(len(before.ids))).values != before.values).any()


@pytest.mark.parametrize("ending", ["take", "close"])
def test_training_waits_for_a_snapshot_that_is_behind(monkeypatch, ending):
    monkeypatch.setattr(snapshots, "_BACKLOG_BYTES", 100)
    table = make_table()
    push(table, range(100))
    with table.snapshots() as opened:
        push(table, range(50))
        trainer = threading.Thread(target=push, args=(table, [99]))
        trainer.start()
        trainer.join(0.1)
        assert trainer.is_alive() and read(table, [99]) == [1]
        if ending == "take":
            table.take(opened["rows"])
            trainer.join()
    trainer.join()
    assert read(table, [99]) == [2]


def test_an_array_grows_with_its_values_even_while_a_view_is_held():
    growing = Growing(np.int64, 3)
    growing.array[5] = 7
    growing.reserve(1_000_000)
    view = growing.array[:9]
    growing.reserve(2_000_000)
    assert len(growing.array) >= 2_000_000
    assert growing.array[5].tolist() == view[5].tolist() == [7, 7, 7]
    assert growing.array[:2_000_000].sum() == 21
