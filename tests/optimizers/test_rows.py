import numpy as np
import pytest
import torch

import pserver_optimizers
from pserver_optimizers import SGD, Adagrad, DelayedNesterov, NAdam, jit
from pserver_optimizers.rows import prepare_rows
from tests.optimizers.rows import new_storage, update_rows
from tests.optimizers.table import CASES, SCALES, TOLERANCES, problem, worst_error

# Adam's rows have SparseAdam's epsilon, and NAdam's assume a steady beta1.
LIKE_DENSE = [n for n in CASES if not {"adam", "adamw"} & {*n.split("-")} and n != "nadam-pushes"]


@pytest.mark.parametrize("name", LIKE_DENSE)
def test_rows_that_are_always_touched_follow_the_dense_rule(name):
    case, rows = CASES[name], len(SCALES)
    first, gradients, expected, _ = problem(name)
    storage, slots = new_storage(case.optimizer, first.reshape(rows, -1)), np.arange(rows)[::-1]
    for k, gradient in enumerate(gradients):
        update_rows(
            case.optimizer_at(k), k, storage, slots, 2 * gradient.reshape(rows, -1)[::-1], 0.5
        )
    assert worst_error(storage[:, 0].ravel(), expected, first) <= TOLERANCES["float32"]


@pytest.mark.parametrize("dim", [1, 7, 16, 37])
@pytest.mark.parametrize(
    ("name", "torch_name", "settings"),
    [
        ("SGD", "SGD", {}),
        ("Adagrad", "Adagrad", {}),
        ("Adam", "SparseAdam", {}),
        ("AdamW", "SparseAdam", {"weight_decay": 0}),
    ],
)
def test_rows_match_torch_with_sparse_gradients(name, torch_name, settings, dim):
    rng, optimizer = np.random.default_rng(0), getattr(pserver_optimizers, name)(0.1, **settings)
    storage = new_storage(optimizer, np.zeros((100, dim)))
    table = torch.zeros(100, dim, dtype=torch.float64)
    reference = getattr(torch.optim, torch_name)([table], lr=0.1)
    for k in range(50):
        slots = rng.choice(90, 30, replace=False)
        gradients = 1e-7 * rng.standard_normal((30, dim), np.float32)  # where epsilon matters
        with torch.sparse.check_sparse_tensor_invariants():
            table.grad = torch.sparse_coo_tensor(
                slots[None], gradients, table.shape, dtype=table.dtype
            )
            reference.step()
        update_rows(optimizer, k, storage, slots, gradients, 1)
    assert np.linalg.norm(storage[:, 0] - table.numpy()) <= 1e-5 * np.linalg.norm(table.numpy())
    assert not storage[90:].any()


def test_a_row_that_misses_the_end_of_a_period_keeps_its_sum():
    rule, gradient = DelayedNesterov(1, 0.5, 2), np.float32([[8]])
    storage = new_storage(rule, np.zeros((1, 1)))
    for count in (0, 2):
        update_rows(rule, count, storage, np.array([0]), gradient, 1)
    assert storage.ravel().tolist() == [-8, 16, 0]
    update_rows(rule, 3, storage, np.array([0]), gradient, 1)
    assert storage.ravel().tolist() == [-12 - 0.5 * 12, 0, 12]


def test_a_late_row_takes_the_step_of_a_nadam_that_has_had_no_gradient_so_far():
    w = torch.zeros(1)
    reference = torch.optim.NAdam([w])
    for gradient in [0.0] * 200 + [3.0]:
        w.grad = torch.tensor([gradient])
        reference.step()
    storage = new_storage(NAdam(), np.zeros((1, 1)))
    update_rows(NAdam(), 200, storage, np.array([0]), np.float32([[3]]), 1)
    assert storage[0, 0, 0] == pytest.approx(w.item(), rel=1e-5)


def test_negative_slots_are_skipped_and_nothing_compiles_late(monkeypatch):
    prepare_rows(SGD(1, maximize=True))
    monkeypatch.delattr(jit, "compile_function")
    sgd = SGD(1, maximize=True).for_push(None, (("momentum", 0.5),))
    storage, slots = new_storage(sgd, np.zeros((3, 2))), np.array([-1, 1] + [-(2**62)] * 30)
    update_rows(sgd, 0, storage, slots, np.ones((32, 2), np.float32), 1)
    update_rows(sgd, 1, storage, slots[:0], np.ones((0, 2), np.float32), 1)
    assert storage[:, 0].tolist() == [[0, 0], [1, 1], [0, 0]]


def test_misuse_is_refused_and_changes_nothing():
    storage, ones = new_storage(Adagrad(), np.zeros((3, 2))), np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        update_rows(Adagrad(), 0, storage, np.array([0]), ones, 1)
    assert not storage.any()


def test_a_row_has_only_the_state_that_its_rule_uses_and_momentum_extends_it():
    assert SGD().row_states == () and SGD(momentum=0.9).row_states == ("momentum_buffer",)
    for case in CASES.values():
        least, most = case.optimizer.variants[0].row_states, case.optimizer.variants[-1].row_states
        assert most[: len(least)] == least and sorted(most) == sorted(case.optimizer.state_names)
