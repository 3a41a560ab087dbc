"""Kernels tell when finite gradients leave values that are not finite."""

import numpy as np
import pytest

from pserver_optimizers import SGD, Adagrad, Adam, Sum
from pserver_optimizers.accelerator import CHUNK_BYTES
from pserver_optimizers.cpu import HOST
from pserver_optimizers.dtypes import FLOAT16, FLOAT32, FLOAT64, HALF_LIMITS, HALVES
from pserver_optimizers.weights import Weights
from tests.optimizers.rows import update_rows


def overflows(weights):
    return {state: indices.tolist() for state, indices in weights.take_overflows().items()}


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_state_that_overflows_is_found_at_any_place(device, dtype, echo):
    size = 2 * CHUNK_BYTES // dtype.itemsize + 19  # three chunks, and a part of a vector
    for index in 0, size // 2 + 5, size - 1:
        weights, gradient = Weights(device, dtype, Adam(), size), np.ones(size, dtype)
        gradient[index] = np.finfo(dtype).max / 4
        weights.update(0, gradient, 1.0, Adam(), 0, echo=echo)
        if not echo and device is not HOST:
            weights.read(0, gradient)
        assert np.isfinite(gradient).all()  # so the weights would never have shown it
        assert overflows(weights) == {"exp_avg_sq": [index]}
        assert not overflows(weights)


def test_a_late_flag_goes_to_the_weights_that_overflowed(device):
    everyone = [Weights(device, FLOAT32, Sum(), 3) for _ in range(9)]  # so some share a queue
    for _ in range(2):
        everyone[0].update(0, np.float32([0, -3e38, 0]), 1.0, Sum(), 0)
    for weights in everyone[1:]:
        weights.update(0, np.ones(3, FLOAT32), 1.0, Sum(), 0)
    everyone[0].read(0, np.empty(3, FLOAT32))
    assert [overflows(weights) for weights in everyone] == [{None: [1]}, *[{}] * 8]


def test_a_preview_raises_no_flag_and_loses_none(device):
    weights, huge, out = (
        Weights(device, FLOAT32, Sum(), 2),
        np.float32([0, 3e38]),
        np.empty(2, "f4"),
    )
    weights.update(0, huge, 1.0, Sum(), 0)
    weights.preview(0, huge, 1.0, Sum(), 0, out)
    assert out.tolist() == [0, np.inf] and not weights._overflow.is_set()
    weights.update(0, huge, 1.0, Sum(), 0)
    weights.preview(0, huge, 1.0, Sum(), 0, out)
    assert overflows(weights) == {None: [1]}


def test_a_sum_of_gradients_that_overflows(device):
    weights, (first, second) = Weights(device, FLOAT32, Sum(), 2), np.float32([[1, 3e38]] * 2)
    weights.update(0, first, 1.0, Sum(), 0, echo=True, addends=((1.0, second),))
    assert overflows(weights) == {None: [1]}


def test_huge_values_that_are_finite_are_no_overflow(device):
    weights, largest = Weights(device, FLOAT32, Adam(), 2), np.finfo(FLOAT32).max
    for state in None, "exp_avg", "exp_avg_sq":
        weights.write(0, np.full(2, largest), state)
    weights.update(0, np.ones(2, FLOAT32), 1.0, Adam(), 1000, echo=True)
    assert not overflows(weights)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_master_copy_overflows_where_its_half_type_does(device, dtype):
    limit = np.float32(HALF_LIMITS[dtype])
    values = np.float32([np.nextafter(limit, np.float32(0)), -limit])
    with np.errstate(over="ignore"):
        assert np.isfinite(values.astype(dtype)).tolist() == [True, False]
    weights = Weights(device, dtype, Sum(), 2)
    weights.update(0, values[:1], 1.0, Sum(), 0, echo=True)
    assert not overflows(weights)
    weights.update(1, values[1:], 1.0, Sum(), 0, echo=True)
    assert overflows(weights) == {None: [1]}


def test_state_beyond_a_half_type_is_no_overflow(device):
    weights = Weights(device, FLOAT16, Adam(), 1)
    weights.update(0, np.float32([1e9]), 1.0, Adam(), 0, echo=True)
    assert not overflows(weights)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_wrap_where_exact_arithmetic_leaves_their_range(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    first, *given = rng.integers(info.min, info.max, (4, 200), dtype, endpoint=True)
    exact = sum(values.astype(object) for values in (first, *given))
    weights = Weights(HOST, np.dtype(dtype), Sum(), 205)
    weights.write(5, first)
    weights.update(5, given[0], 1.0, Sum(), 0, addends=((1.0, given[1]), (1.0, given[2])))
    expected = [5 + i for i, value in enumerate(exact) if not info.min <= value <= info.max]
    assert 0 < len(expected) < 200 and overflows(weights) == {None: expected}


@pytest.mark.parametrize("column", [0, 17, 20])  # in each width of vector
@pytest.mark.parametrize("optimizer", [SGD(1e9), Adagrad()], ids=["weights", "state"])
def test_the_first_row_that_overflows_is_returned(optimizer, column):
    storage, slots = np.zeros((4, 2, 21), FLOAT32), np.array([2, -1, 0, 1])
    storage[-1] = np.inf  # a row that is not updated
    gradients = np.ones((4, 21), FLOAT32)
    assert update_rows(optimizer, 0, storage, slots, gradients, 1.0) is False
    gradients[1:, column] = 1e30
    assert update_rows(optimizer, 1, storage, slots, gradients, 1.0) is True
