"""The table of rules on every device, and what the table cannot show."""

import inspect
import re

import numpy as np
import pytest
import torch

import pserver_optimizers
from pserver_optimizers import SGD, Adam, Ftrl, RMSprop
from pserver_optimizers.weights import Weights
from tests.optimizers.table import CASES, TOLERANCES, problem, worst_error
from tests.support.harness import ROOT

START = 3  # so that no array is aligned


def train(device, optimizer_at, first, gradients):
    weights = Weights(device, first.dtype, optimizer_at(None), START + first.size)
    weights.write(START, first)
    for k, gradient in enumerate(gradients):
        weights.update(START, 4 * gradient, 0.25, optimizer_at(k), k)

    def read(state=None):
        out = np.empty_like(first)
        weights.read(START, out, state)
        return out

    return read


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_rule_matches_its_reference(device, name, dtype):
    case = CASES[name]
    first, gradients, expected, expected_state = problem(name)
    read = train(
        device,
        lambda k: case.optimizer if k is None else case.optimizer_at(k),
        first.astype(dtype),
        gradients.astype(dtype),
    )
    assert worst_error(read(), expected, first) <= TOLERANCES[dtype]
    for state, values in expected_state.items():
        assert worst_error(read(state), values, 0) <= TOLERANCES[dtype], state


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", CASES)
def test_a_preview_has_the_bits_of_the_update_and_changes_nothing(device, name, dtype):
    case, (first, gradients, *_) = CASES[name], problem(name)
    weights = Weights(device, np.dtype(dtype), case.optimizer, START + first.size)
    weights.write(START, first)

    def stored():
        arrays = np.empty((1 + len(case.optimizer.state_names), START + first.size), dtype)
        for state, out in zip((None, *case.optimizer.state_names), arrays, strict=True):
            weights.read(0, out, state)
        return arrays

    for k, gradient in enumerate(gradients[:15].astype(dtype)):
        before, preview = stored(), np.empty_like(gradient)
        weights.preview(START, gradient, 0.3, case.optimizer_at(k), k, preview)
        assert stored().tobytes() == before.tobytes()
        weights.update(START, gradient, 0.3, case.optimizer_at(k), k)
        assert stored()[0, START:].tobytes() == preview.tobytes()


def test_the_table_has_every_public_name_and_setting():
    classes = {getattr(pserver_optimizers, name) for name in pserver_optimizers.__all__}
    classes -= {pserver_optimizers.Optimizer, pserver_optimizers.Schedule}
    used = [case.optimizer for case in CASES.values()]
    used += [optimizer.schedule for optimizer in used if getattr(optimizer, "schedule", None)]
    for kind in classes:
        for name, parameter in inspect.signature(kind).parameters.items():
            values = {getattr(one, name) for one in used if type(one) is kind}
            assert values - {parameter.default}, f"no case sets {kind.__name__}'s {name}"


def test_a_misplaced_epsilon_would_show():
    first, gradients, expected, _ = problem("adam")
    m = v = 0
    w = first
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 1e-3 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
    assert worst_error(w, expected, first) > 0.1


@pytest.mark.parametrize(
    "name", ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "NAdam", "RAdam", "Adamax"]
)
def test_names_and_defaults_are_those_of_torch(name):
    optimizer = getattr(pserver_optimizers, name)()
    defaults = getattr(torch.optim, name)([torch.zeros(1)]).defaults
    ignored = {"foreach", "fused", "capturable", "differentiable"}
    ignored |= {"decoupled_weight_decay"} if name == "AdamW" else set()
    assert {key: getattr(optimizer, key) for key in defaults.keys() - ignored} == {
        key: defaults[key] for key in defaults.keys() - ignored
    }


def test_l1_leaves_a_zero_weight_alone(device):
    sgd = SGD(0.5, weight_decay=0.25, regularization="l1")
    read = train(device, lambda k: sgd, np.float32([0, 2, -2]), np.zeros((1, 3), np.float32))
    assert read().tolist() == [0, 1.875, -1.875]


def test_ftrl_makes_exact_zeros_and_never_nan(device):
    ftrl = Ftrl(0.5, beta=0, l1=1)
    gradients = np.float32([[0, 1e-30, 0.5, 4]])
    assert train(device, lambda k: ftrl, np.zeros(4, np.float32), gradients)().tolist() == [
        *(0, 0, 0),
        -0.375,
    ]


def test_ftrl_stands_still_at_a_rate_of_zero(device):
    first, gradients = np.float32([1, -2]), np.float32([[1, 2], [3, 4], [5, 6]])
    ftrl, idle = Ftrl(l1=0.1), Ftrl(l1=0.1).for_push(0, ())
    paused = train(device, lambda k: idle if k in (0, 2) else ftrl, first, gradients)
    assert paused().tolist() == train(device, lambda k: ftrl, first, gradients[1:2])().tolist()


def test_rmsprop_takes_momentum_late(device):
    first, gradients = np.float32([1, -2]), np.float32([[1, 2], [3, -4], [5, 6]])
    plain, heavy = RMSprop(), RMSprop().for_push(None, (("momentum", 0.5),))
    late = train(device, lambda k: heavy if k else plain, first, gradients)
    w = [train(device, lambda k: plain, first, gradients[:n])() for n in (1, 2, 3)]
    np.testing.assert_allclose(late(), w[2] + 0.5 * (w[1] - w[0]), rtol=1e-6)


def test_centered_rmsprop_survives_a_steady_gradient(device):
    rmsprop = RMSprop(1e-9, alpha=0.5, centered=True)
    gradients = np.tile(np.random.default_rng(0).standard_normal(99, np.float32), (60, 1))
    assert np.isfinite(train(device, lambda k: rmsprop, np.ones(99, np.float32), gradients)()).all()


def test_a_value_does_not_depend_on_its_place_in_the_array(device):
    gradients = np.tile(np.random.default_rng(0).standard_normal((20, 1), np.float32), 37)
    read = train(device, lambda k: Adam(weight_decay=0.1), np.ones(37, np.float32), gradients)
    assert len(set(read().tolist())) == 1


def test_the_rule_that_the_manual_adds(device):
    manual = (ROOT / "docs/optimizers.md").read_text().partition("## Adding a rule")[2]
    names = dict(vars(pserver_optimizers.rules))
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    signum = names["Signum"](0.01, weight_decay=0.1)
    gradients = np.random.default_rng(0).standard_normal((50, 37))
    w, m = np.ones(37), 0
    for g in gradients:
        m = 0.9 * m + 0.1 * g
        w = w - 0.01 * (np.sign(m) + 0.1 * w)
    np.testing.assert_allclose(train(device, lambda k: signum, np.ones(37), gradients)(), w, 1e-12)
