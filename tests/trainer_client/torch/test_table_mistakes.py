"""Dropped tables, rows that a job does not take, and the errors for slips with tables."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch import optim

from pserver import LocalCopy
from pserver.checkpoints.restore import export
from tests.support.harness import ROOT
from tests.support.tables import ones, rows_of
from trainer_client import PServerError, PServerWarning
from trainer_client.rows import as_ids
from trainer_client.torch import DistributedOptimizer, Embedding, EmbeddingCollection, pull


def two_tables():
    return EmbeddingCollection({name: Embedding(name, 2) for name in "ab"})


def backward(model, keys):
    model.zero_grad()
    sum(model(dict.fromkeys(keys, torch.tensor([1]))).values()).sum().backward()


@pytest.mark.extended
def test_a_dropped_table_stops_only_the_steps_that_use_it(wrap, monkeypatch):
    optimizer = wrap(model := two_tables(), optim.SGD(model.parameters(), 0.1))
    ps = optimizer.client
    backward(model, "ab"), optimizer.step()
    backward(model, "ab"), ps.drop_table("b")
    with pytest.raises(KeyError, match="table: b does not exist; it was dropped"):
        optimizer.step()
    backward(model, "a"), optimizer.step()
    with monkeypatch.context() as patch:
        patch.setattr(ps._tables, "_ask", None)  # it costs no round trip either
        backward(model, "a"), optimizer.step()
    ps.init_table("b", 5, None)
    backward(model, "a"), optimizer.step()
    assert optimizer.job_steps == 4
    with pytest.raises(KeyError, match="parameter: c does not exist"):
        ps.send_grads({}, settings={"c": {"lr": 1}})


@pytest.mark.mostly_extended
@pytest.mark.parametrize("is_own", [True, False])
def test_overlap_goes_on_after_a_drop(cluster, connect, is_own):
    model = torch.nn.ModuleList([tables := two_tables(), head := torch.nn.Linear(2, 1)])
    optimizer = DistributedOptimizer(
        model, optim.SGD(model.parameters(), 0.1), client=connect(cluster), overlap=True
    )
    for step in range(6):
        if step == 3:
            (optimizer.client if is_own else connect(cluster)).drop_table("b")
        optimizer.zero_grad()
        rows = tables(dict.fromkeys("ab" if step < 3 else "a", torch.tensor([1])))
        head(sum(rows.values())).sum().backward(), optimizer.step()
    assert optimizer.job_steps == 6


def test_rows_loaded_before_wrapping_are_not_ignored_in_silence(wrap):
    def join(rows):
        (model := two_tables()).load_state_dict({"a.weight": rows})
        return model, wrap(model, optim.SGD(model.parameters(), 0.1), mode="async")

    model, optimizer = join(torch.ones(3, 2))
    join(torch.ones(3, 2))  # the job has just these
    with pytest.warns(PServerWarning, match="keeps its rows of table a, and those that"):
        join(torch.zeros(3, 2))
    backward(model, "a"), optimizer.step()
    with pytest.warns(PServerWarning, match="keeps its rows of table a, and those that"):
        join(torch.ones(4, 2))
    assert rows_of(optimizer.client, "a") == pytest.approx({0: 1, 1: 0.9, 2: 1})


def test_only_eval_keeps_a_trainers_lookups_from_creating_rows(wrap):
    ps = wrap(model := two_tables(), optim.SGD(model.parameters()), mode="async").client
    for id_, mode in enumerate([torch.no_grad, torch.inference_mode]):
        with mode():
            model["a"](torch.tensor([id_]))
    model.requires_grad_(False)["a"](torch.tensor([2]))
    model.eval()["a"](torch.tensor([3]))
    assert sorted(rows_of(ps, "a")) == [0, 1, 2]


def test_an_export_obeys_later_drops_as_a_restart_does(start_cluster, connect, tmp_path):
    ps = connect(start_cluster(2, checkpoint_dir=(root := tmp_path / "checkpoints")))
    ps.begin_init_params(), ps.finish_init_params()
    for name in "abc":
        ps.init_table(name, 1, None), ps.set_rows(name, *ones(range(9)))
    folder, file = root / ps.save_checkpoint(), tmp_path / "model"
    ps.alter_table("a", max_rows=4), ps.drop_table("b"), ps.drop_table("c")
    ps.init_table("c", 2, None)
    export(folder, file)
    assert [len(load_file(file)[f"{name}/ids"]) for name in "abc"] == [9, 9, 9]
    export(root, file)
    saved = load_file(file)
    assert len(saved["a/ids"]) == 9 and "b/ids" not in saved and not len(saved.get("c/ids", ()))
    with pytest.raises(ValueError, match="has 9 rows; raise max_rows with alter_table"):
        ps.load_model(file, strict=False)


def test_errors_name_the_call_that_was_meant(cluster, connect, tmp_path):
    model, ps, old = two_tables(), connect(cluster), tmp_path / "old"
    DistributedOptimizer(model, optim.SGD(model.parameters()), client=connect(cluster))
    save_file({f"{name}.weight": torch.ones(3, 2) for name in "ab"}, old)
    for call, kind, message in [
        (lambda: ps.load_model(old), KeyError, r"a\.weight does not .* pull\(model, client\)"),
        (lambda: pull(model, LocalCopy(old)), ValueError, "only in the LocalCopy\n.*load_model"),
        (lambda: pull(Embedding("c", 2), LocalCopy(ps)), ValueError, "is not in the LocalCopy"),
        (lambda: pull(model, str(old)), ValueError, r"LocalCopy\(path\)"),
        (lambda: LocalCopy(cluster.address), PServerError, r"pass Client\(address\)"),
        (lambda: LocalCopy(cluster), ValueError, r"pass Client\(address\)"),
        (lambda: ps.get_params("a"), KeyError, "table, use get_rows"),
        (lambda: LocalCopy(ps).get_params("a"), KeyError, "a is a table, not a parameter"),
        (lambda: ps.init_table("c", 1, None, ttl=0), ValueError, "seconds above 0, not 0$"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    pull(two_tables(), ps), ps.load_model(old)

    page = (ROOT / "docs/tables.md").read_text()
    exec(re.search(r"## Scans.*?```python(.*?)```", page, re.S)[1].replace("movies", "a"), ns := {})
    ns["update"](ps), ps.delete_rows("a", [0]), ns["update"](ps)
    assert sorted(ns["cache"]) == [1, 2] and all(row.base is None for row in ns["cache"].values())


@pytest.mark.parametrize(
    "option", [{"ttl": "1 month"}, {"max_rows": 0}, {"min_count": 0}, {"seed": -1}]
)
def test_a_bad_option_is_refused_when_the_module_is_made(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Embedding("a", 2, **option)


@pytest.mark.parametrize(
    "ids, message",
    [
        ([1, 2**64], "flat index 1 does not fit in 64 bits"),
        (np.array([[-(2**63) - 1]], object), "flat index 0 does not fit in 64 bits"),
        ({1, 2}, r"not a set; pass list\(ids\)"),
        ({1: 2}.keys(), r"pass list\(ids\)"),
        ([2**64 - 1, -1.0], "not float64"),
    ],
)
def test_bad_ids_are_explained(ids, message):
    with pytest.raises(ValueError, match=message):
        as_ids(ids, "a")


def test_signed_and_unsigned_ids_may_share_a_list():
    assert as_ids([[2**64 - 1, -1, np.int64(2**62 + 1)]], "a").tolist() == [[-1, -1, 2**62 + 1]]
