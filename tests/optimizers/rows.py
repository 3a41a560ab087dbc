"""Rows in a plain array, for the kernels that take their addresses."""

import numpy as np

from pserver_optimizers import rows


def new_storage(optimizer, weights):
    states = optimizer.variants[-1].row_states
    storage = np.empty((len(weights), 1 + len(states), weights.shape[1]), np.float32)
    storage[:] = np.float32([0, *map(optimizer.initial_value, states)])[:, None]
    storage[:, 0] = weights
    return storage


def update_rows(optimizer, count, storage, slots, gradients, scale):
    """Negative slots are skipped."""
    addresses = np.where(slots < 0, 0, storage.ctypes.data + slots * storage.strides[0])
    return rows.update_rows(optimizer, count, addresses, gradients, scale)
