"""One shard's part of a table, with no network, against a naive twin."""

import collections
import threading

import numpy as np
import pytest

from pserver.logic.round import Update
from pserver.shard.warnings import Warnings
from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.tables import admission, history, kernels
from pserver.storage.tables import snapshot as snapshots
from pserver.storage.tables import table as tables
from pserver.storage.tables.group import Batch, RowGradient, TableGroup
from pserver.storage.tables.growing import Growing
from pserver.storage.tables.store import whole
from pserver.storage.tables.table import Table
from pserver_optimizers import SGD, Adagrad, Adam, RMSprop, Sum
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.lane_pb2 import Position
from pserver_proto.model.placement import Place, shards_of_rows
from pserver_proto.model.table_specs import TableSpec


def make_table(optimizer=None, *, budget=None, place=None, dim=2, name="t", now=None, **limits):
    """`now` is a list that holds the time."""
    limits = {"max_rows": None, "min_count": 1} | limits
    spec, now = TableSpec(name, dim, optimizer or Sum(), 0.0, 0, **limits), now or [0.0]
    context = place or Place(0, 1), budget or Budget(), Overflows(Warnings())
    return Table(spec, *context, lambda: now[0])


def batch_of(table, ids, value=1):
    ids = np.array(ids, np.int64)
    return Batch(whole(ids), ids, np.full((len(ids), table.spec.dim), value, np.float32))


def read(table, ids, create=False):
    group, batch = TableGroup([table]), batch_of(table, ids, np.nan)
    (group.use if create else group.read)(batch)
    return batch.values[:, 0].tolist()


def write(table, ids, value):
    TableGroup([table]).write(batch_of(table, ids, value))


def push(table, *batches, optimizer=None):
    """One round, in which each trainer pushes ones."""
    group, optimizer = TableGroup([table]), optimizer or table.spec.optimizer
    gradients = [(1.0, RowGradient(batch_of(table, ids), 0, optimizer)) for ids in batches]
    with group.changing("apply"):
        group.apply(Update(gradients, len(batches)))


def alter(table, **limits):
    table.alter(table.spec.altered(table.spec.limits._replace(**limits)))
    trim(table)


def trim(table):
    while table.needs_trim():
        table.trim()


def scan(table, since=None, meanwhile=lambda: None):
    """(whether it continues, the removed ids, the first value of each listed row, the position)"""
    start, rows = table.start_scan(since or Position()), {}
    stamp, below = since.stamp if start.continues else 0, start.slots
    while below:
        ids, weights, below, start.position.seen = table.changes(
            start.position.history, stamp, below
        )
        rows |= dict(zip(ids.tolist(), weights[:, 0].tolist(), strict=True))
        meanwhile()
    return start.continues, np.frombuffer(start.removed, np.int64).tolist(), rows, start.position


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
        action = rng.choice(["push", "push", "push", "use", "read", "write", "delete"])
        if action == "push":
            push(table, ids)
            twin.push(ids)
        elif action == "delete":
            table.delete(np.array(ids[:15], np.int64))
            for id_ in ids[:15]:
                twin.rows.pop(id_, None), twin.counts.pop(id_, None)
        elif action == "write":
            ids = list(dict.fromkeys(ids))[:5]
            write(table, ids, step)
            twin.use(ids, ids)
            twin.rows.update({id_: step for id_ in ids if id_ in twin.rows})
        else:
            expected = [twin.rows.get(id_, 0) for id_ in ids]
            assert read(table, ids, create=action == "use") == expected
            if action == "use":
                twin.use(ids, ids if min_count == 1 else [])
        assert held(table, parts=1 << step % 5) == sorted(twin.rows)
    assert read(table, list(twin.rows)) == list(twin.rows.values())
    assert table.rows.tally.evictions > 0 if max_rows else len(twin.rows) > 400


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
    monkeypatch.setattr(admission, "_CANDIDATES", 1000)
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
    TableGroup([table]).batch(*batch_of(table, ids[owners == 1]))
    with pytest.raises(InvalidArgumentError, match="does not live on shard 1"):
        TableGroup([table]).batch(*batch_of(table, ids[owners == 0]))


@pytest.mark.parametrize("max_rows", [None, 3000])
def test_a_snapshot_has_the_rows_of_one_instant_whatever_changes(monkeypatch, max_rows):
    monkeypatch.setattr(snapshots, "_CHUNK_BYTES", 3200)
    table, rng = make_table(Adagrad(lr=1), max_rows=max_rows), np.random.default_rng(1)
    for _ in range(20):
        push(table, rng.integers(0, 4000, 500))
    before, chunks = table.rows.copy(np.arange(len(table.rows)), 2, 0), []
    with table.snapshots() as opened:
        while taken := table.take(opened["rows"]):
            chunks += taken
            push(table, rng.integers(0, 9000, 100))
            read(table, rng.integers(0, 9000, 50), create=True)
            write(table, rng.integers(0, 9000, 10), 1)
            table.delete(rng.integers(0, 9000, 400))
    order = np.argsort(np.concatenate([chunk.ids for chunk in chunks]))
    for column, expected in enumerate(before):
        if expected is not None:
            saved = np.concatenate([chunk[column] for chunk in chunks])
            assert (saved[order] == expected[np.argsort(before.ids)]).all()
    assert read(table, before.ids) != before.values[:, 0, 0].tolist()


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


@pytest.mark.parametrize("max_rows", [None, 300])
def test_scans_miss_nothing_while_rows_come_go_and_move(monkeypatch, max_rows):
    monkeypatch.setattr(tables, "_SLOTS_AT_ONCE", 37)
    table, rng = make_table(max_rows=max_rows), np.random.default_rng(2)
    copy, position = {}, None

    def change():
        push(table, rng.integers(0, 900, rng.integers(0, 20)))
        table.delete(rng.integers(0, 900, rng.integers(0, 15)))

    push(table, range(280))
    for turn in range(60):
        for meanwhile in (change, lambda: None):
            continues, removed, rows, position = scan(table, position, meanwhile)
            assert continues == bool(turn or meanwhile is not change)
            copy = {id_: value for id_, value in copy.items() if id_ not in removed} | rows
        assert copy == dict(zip(held(table), read(table, held(table)), strict=True))
        read(table, held(table), create=True)
        assert scan(table, position)[:3] == (True, [], {})  # a use is no change
        change()


def test_a_scan_is_whole_once_the_log_has_lost_a_removal():
    table, count = make_table(), history.LOGGED_REMOVALS
    write(table, range(count + 9), 1)
    table.delete(np.arange(5))  # so that the log wraps around
    position = scan(table)[3]
    table.delete(np.arange(5, count + 5))
    continues, removed, rows, _ = scan(table, position)
    assert continues and sorted(removed) == [*range(5, count + 5)] and not rows
    table.delete(np.array([count + 5]))
    assert scan(table, position)[:3] == (False, [], dict.fromkeys(range(count + 6, count + 9), 1))


def test_a_restored_history_continues_only_for_readers_that_saw_nothing_later():
    table = make_table()
    push(table, [1, 2])
    early = scan(table)[3]
    table.delete(np.array([1]))
    saved = table.rows.history.save(table.rows.stamp)
    straddling = scan(table, early, lambda: push(table, [2]))[3]
    straddling.seen = table.rows.stamp
    restored = history.History.continuing(saved)
    assert restored.removed_since(early).tolist() == [1]
    assert restored.removed_since(straddling) is None
    assert history.History().removed_since(early) is None


def test_a_row_expires_once_it_is_unused_for_its_ttl():
    now, budget = [100.0], Budget()
    table = make_table(ttl=10.0, now=now, budget=budget)
    push(table, range(5))
    now[0] = 105
    read(table, [0], create=True), read(table, [1]), push(table, [2]), write(table, [3], 7)
    for now[0], left in [(109.9, [0, 1, 2, 3, 4]), (110.1, [0, 2, 3]), (115.1, [])]:
        trim(table)
        assert held(table) == left
    assert budget.used == 0 and vars(table.rows.tally) == {
        "admissions": 5,
        "evictions": 0,
        "expiries": 5,
    }


def test_limits_can_come_change_and_go():
    now, budget = [0.0], Budget()
    table = make_table(now=now, budget=budget)
    for id_ in (4, 3, 2, 1, 0, 4):
        push(table, [id_])
    plain = budget.used
    alter(table, max_rows=3)
    assert held(table) == [0, 1, 4]
    now[0] = 50
    alter(table, max_rows=None, ttl=10.0, min_count=2)
    now[0] = 55
    push(table, [1, 7, 8]), push(table, [7]), trim(table)
    assert held(table) == [0, 1, 4, 7]
    now[0] = 61
    trim(table)
    assert held(table) == [1, 7]
    alter(table, ttl=None, min_count=1)
    now[0] = 1e9
    push(table, [5, 6, 9]), trim(table)
    assert held(table) == [1, 5, 6, 7, 9] and budget.used == plain


@pytest.mark.parametrize("rule", [SGD(1), RMSprop(1, centered=True)], ids=["sgd", "rmsprop"])
def test_rows_get_a_momentum_buffer_only_when_a_push_brings_momentum(monkeypatch, rule):
    monkeypatch.setattr(snapshots, "_CHUNK_BYTES", 3200)
    with_momentum, ids = rule.for_push(None, (("momentum", 0.5),)), np.arange(1000)
    narrow, wide = make_table(rule), make_table(with_momentum)
    for table in (narrow, wide):
        push(table, ids, optimizer=rule), push(table, ids[::3], optimizer=rule)
    assert wide.stored_bytes - narrow.stored_bytes == len(ids) * 2 * 4
    with narrow.snapshots() as opened:
        before = read(narrow, ids)
        for table in (narrow, wide) * 2:
            push(table, ids[::2] + 500, optimizer=with_momentum)
        chunks = [
            chunk for taken in iter(lambda: narrow.take(opened["rows"]), []) for chunk in taken
        ]
    saved = {
        i: row[0, 0] for chunk in chunks for i, row in zip(chunk.ids, chunk.values, strict=True)
    }
    assert [saved[id_] for id_ in ids] == before
    assert read(narrow, range(1500)) == read(wide, range(1500)) != before
    assert narrow.stored_bytes == wide.stored_bytes


def test_tables_updated_together_end_as_they_do_alone_with_few_kernel_calls(monkeypatch):
    rng, adam, calls = np.random.default_rng(3), Adam(0.1), collections.Counter()
    together, alone = (
        [make_table(adam, name=f"t{k}", max_rows=[None, 15][k % 2]) for k in range(8)] for _ in "ab"
    )
    for step in range(40):
        chosen = [[k for k in range(8) if step > 30 or rng.random() < 0.8] for _ in range(2)]
        offers = collections.defaultdict(list)
        for weight, numbers in enumerate(chosen, 1):
            bounds = np.cumsum([0, *rng.integers(0, 12, len(numbers))])
            values = rng.standard_normal((bounds[-1], 2), np.float32)
            batch = Batch(bounds, rng.integers(0, 25, bounds[-1]), values)
            for position, k in enumerate(numbers):
                offers[k].append((weight, RowGradient(batch, position, adam)))
        for k, own in offers.items():
            TableGroup([alone[k]]).apply(Update([(w, g.copy()) for w, g in own], 3))
        for name in ("append", "fold", "stamp", "touch") * (step == 39):
            kernel = getattr(kernels, name)
            counted = lambda *a, name=name, kernel=kernel: calls.update([name]) or kernel(*a)  # noqa: E731
            monkeypatch.setattr(kernels, name, counted)
        TableGroup([together[k] for k in offers]).apply(*(Update(o, 3) for o in offers.values()))
    assert calls == {"append": 2, "fold": 1, "stamp": 1, "touch": 1}
    for one, other in zip(together, alone, strict=True):
        assert held(one) == held(other) and read(one, range(25)) == read(other, range(25))
