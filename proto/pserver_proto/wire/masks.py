"""The payload of a masked write: the values that change, and a bit for each value."""

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model import tensors
from pserver_proto.model.tensors import BYTE, Array, DType


def encode(values: Array, mask: Array) -> Array:
    return np.concatenate([values[mask].view(BYTE), np.packbits(mask)])


def decode(payload: Array, dtype: DType, size: int, what: str) -> tuple[Array, Array]:
    """All `size` values, which are 0 where they do not change, and the mask."""
    start = len(payload) - (size + 7) // 8
    if start < 0:
        raise InvalidArgumentError(f"{what} has {len(payload)} bytes, too few for its mask")
    mask, values = np.unpackbits(payload[start:], count=size).view(bool), np.zeros(size, dtype)
    values[mask] = tensors.decode(payload[:start], dtype, int(np.count_nonzero(mask)), what)
    return values, mask
