"""The int8 form against a decoder written from lane.proto's description."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from pserver_proto.wire import int8

BOUNDS = np.array([0, 1, 1, 257, 1000])


def decode(data):
    """The values, and the scale of each."""
    values, scales, rest = [], [], bytes(data)
    for size in np.diff(BOUNDS):
        for count in np.bincount(np.arange(size) // 256):
            scale = np.frombuffer(rest[:2], bfloat16).astype(np.float64)
            values += [*scale * np.frombuffer(rest[2 : 2 + count], np.int8)]
            scales += [*scale] * count
            rest = rest[2 + count :]
    assert not rest
    return np.array(values), np.array(scales)


@pytest.mark.parametrize("size", [0, 1e-42, 1e-30, 1, int8.LARGEST / 8])
def test_what_is_sent_and_what_is_dropped_add_up(size):
    values, residual = (size * np.random.default_rng(0).standard_normal((2, 1000))).astype("f4")
    data, dropped = np.empty(int8.size_of_blocks(BOUNDS), np.uint8), np.empty_like(values)
    int8.encode_sum(values, residual, BOUNDS, data, dropped)
    sent, scales = decode(data)
    assert len(data) == 1000 + 2 * 5
    assert np.array_equal(sent + dropped, values + residual)
    assert (abs(dropped) <= 0.5001 * scales).all()
    assert scales.max() <= max(1.01 * abs(values + residual).max() / 127, 2.0**-126)

    total = np.zeros_like(values)
    int8.add_decoded(data, BOUNDS, total)
    assert np.array_equal(total, sent)


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_stays_visible_and_spoils_only_its_run(wrong):
    values, total = np.ones(1000, np.float32), np.zeros(1000, np.float32)
    values[300] = wrong
    data = np.empty(int8.size_of_blocks(BOUNDS), np.uint8)
    int8.encode_difference(values, total, BOUNDS, data)
    int8.add_decoded(data, BOUNDS, total)
    assert np.flatnonzero(np.isnan(total)).tolist() == list(range(257, 513))
