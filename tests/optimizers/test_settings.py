"""Optimizers as values: their checks, their copies and their messages."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import pserver_optimizers as ours
from pserver_optimizers import SGD, Adam, Sum
from pserver_optimizers.symbols import trace
from pserver_proto import optimizer_pb2
from pserver_proto.model.optimizer_config import optimizer_from_proto, optimizer_to_proto
from tests.optimizers.table import CASES


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (SGD, "lr", -0.1),
        (SGD, "lr", float("nan")),
        (SGD, "lr", "0.1"),
        (SGD, "lr", None),
        (SGD, "lr", 10**400),
        (SGD, "momentum", float("inf")),
        (SGD, "momentum", True),
        (SGD, "nesterov", "no"),
        (SGD, "regularization", "l3"),
        (SGD, "regularization", None),
        (SGD, "schedule", abs),
        (SGD, "decay_mult", -1),
        (Adam, "betas", (0.9, 1.0)),
        (Adam, "betas", (0.9,)),
        (Adam, "betas", 0.9),
        (ours.RMSprop, "alpha", 1.5),
        (ours.Ftrl, "l1", -1),
        (ours.CosineDecay, "steps", 0),
        (ours.CosineDecay, "steps", 2.5),
        (ours.ExponentialDecay, "gamma", 2),
        (ours.Warmup, "steps", -1),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_setting_is_named_with_its_value(kind, setting, value):
    with pytest.raises(ValueError, match=f"{kind.__name__}'s {setting} must be") as error:
        kind(**{setting: value})
    assert str(error.value).endswith(f"not {value!r}")


def test_a_period_is_a_whole_number_that_no_push_replaces():
    for period in (0, 2.5):
        with pytest.raises(ValueError, match="period must be a whole number from 1"):
            ours.DelayedNesterov(0.7, 0.9, period)
    with pytest.raises(ValueError, match="no numeric setting 'period'; it has lr, momentum"):
        ours.DelayedNesterov(0.7, 0.9, 4).for_push(None, (("period", 2),))


def test_nesterov_needs_momentum_as_in_torch():
    for settings in ({}, {"momentum": 0.9, "dampening": 0.1}):
        with pytest.raises(ValueError, match="nesterov needs a momentum and no dampening"):
            SGD(nesterov=True, **settings)


def test_equal_by_value_however_they_are_spelt():
    spelt = Adam(torch.tensor(0.5), betas=[np.float32(0.5), 0], regularization="L2", amsgrad=1)
    assert len({spelt, Adam(0.5, betas=(0.5, 0.0), amsgrad=True)}) == 1
    assert Adam(weight_decay=0.01) != ours.AdamW()


def test_a_push_replaces_numbers_and_nothing_else():
    adam = Adam(weight_decay=0.5, schedule=ours.Warmup(3))
    assert adam.decay == 0.5
    pushed = adam.for_push(0, (("beta2", 0.5), ("decay_mult", 3)))
    assert pushed == Adam(
        0, betas=(0.9, 0.5), weight_decay=0.5, decay_mult=3, schedule=adam.schedule
    )
    assert pushed.decay == 1.5
    assert Sum().for_push(0.1, ()) == Sum()
    for setting in ("amsgrad", "momentum", "schedule"):
        with pytest.raises(ValueError, match=f"no numeric setting '{setting}'; it has lr, .*beta2"):
            adam.for_push(None, ((setting, 1),))
    with pytest.raises(ValueError, match=r"beta1 must be a number in \[0, 1\), not 1"):
        adam.for_push(None, (("beta1", 1),))
    with pytest.raises(ValueError, match="lr must be"):
        adam.for_push(-1, ())


def test_schedules_hold_for_any_count():
    for case in CASES.values():
        if schedule := getattr(case.optimizer, "schedule", None):
            assert all(0 <= schedule(k) <= 1 for k in (0, 10**6, 2**63 - 1))


def test_every_case_survives_a_message_and_a_copy():
    for optimizer in (case.optimizer for case in CASES.values()):
        program, sent = optimizer.program, optimizer_to_proto(optimizer).SerializeToString()
        received = optimizer_from_proto(optimizer_pb2.Optimizer.FromString(sent))
        for twin in (received, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
            assert twin == optimizer and twin.program is program


def test_absent_fields_take_defaults_or_are_named():
    message = optimizer_pb2.Optimizer
    assert optimizer_from_proto(message(adamw={})) == ours.AdamW()
    assert optimizer_from_proto(message(sgd={"lr": 0})) == SGD(0)
    with pytest.raises(ValueError, match="names no rule"):
        optimizer_from_proto(message())
    with pytest.raises(ValueError, match="schedule names no kind"):
        optimizer_from_proto(message(sgd={"schedule": {}}))
    with pytest.raises(ValueError, match="StepDecay's gamma must be"):
        optimizer_from_proto(message(sgd={"schedule": {"step": {"size": 3}}}))


def test_a_subclass_is_refused_since_no_shard_has_its_code():
    class Mine(SGD):
        pass

    with pytest.raises(ValueError, match="cannot run Mine"):
        optimizer_to_proto(Mine())


def test_mistakes_in_a_rule_are_explained():
    with pytest.raises(TypeError, match="use where"):
        trace(lambda w, g, state, c: w if g > 0 else -w)
    with pytest.raises(AttributeError, match=r"uses eps, which is not among \['rate'\]"):
        trace(lambda w, g, state, c: w - c.eps, (), ["rate"])


def test_no_compiler_or_device_library_loads_until_it_is_needed():
    script = """
import sys, pserver_optimizers.rows, pserver_optimizers.devices, trainer_client
pserver_optimizers.devices.open_device("cpu")
print({"numba", "llvmlite", "cupy", "pyopencl", "torch", "jax"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
