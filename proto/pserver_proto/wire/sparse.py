"""The sparse form of a gradient, which leaves out runs of zeros. lane.proto describes it."""

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import BYTE, Array
from pserver_proto.wire.frames import ReplyBuffer

RUN_BYTES = 256


def encode(data: Array) -> Array:
    if len(data) % RUN_BYTES:
        data = np.concatenate([data, np.zeros(-len(data) % RUN_BYTES, BYTE)])
    runs = data.reshape(-1, RUN_BYTES)
    kept = np.bitwise_or.reduce(runs.view(np.uint64), axis=1) != 0
    return np.concatenate([runs[kept].ravel(), kept.view(BYTE)])


def decode(payload: Array, size: int, buffer: ReplyBuffer, what: str) -> Array:
    """The `size` bytes that it stands for, in a `buffer`, which may overlay the payload."""
    count = -(-size // RUN_BYTES)
    values, kept = payload[:-count].copy(), np.flatnonzero(payload[-count:])
    if len(payload) != len(kept) * RUN_BYTES + count:
        raise InvalidArgumentError(f"{what} has {len(payload)} bytes, which do not fit its runs")
    data = buffer(count * RUN_BYTES)
    data[:] = 0
    data.reshape(count, RUN_BYTES)[kept] = values.reshape(-1, RUN_BYTES)
    return data[:size]
