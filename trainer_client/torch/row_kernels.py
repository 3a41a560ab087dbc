"""The loops of a lookup, compiled by Numba. Nothing here checks a bound.

`numbers` has, for each id of a batch, its position among the distinct ids, or -1 for the padding.
"""

import numba
import numpy as np

from pserver_proto.machine.compiling import compiled, pointer, prefetch
from pserver_proto.model.tensors import Array

_AHEAD = 16  # how many rows ahead to prefetch
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@compiled("i8(i8[::1], b1, i8, i8[::1], i8[::1])")
def number(ids: Array, is_padded: bool, padding: int, distinct: Array, numbers: Array) -> int:
    """Fill in the distinct ids and `numbers`. Returns how many are distinct."""
    bits, count = 2, 0
    while 1 << bits < 4 * len(ids):
        bits += 1
    seen, mask = np.zeros(1 << bits, np.int32), (1 << bits) - 1
    for i in range(len(ids)):
        mixed = np.uint64(ids[i]) * _GOLDEN
        cell = np.int64((mixed ^ mixed >> np.uint64(32)) * _GOLDEN >> np.uint64(64 - bits))
        while seen[cell] and distinct[seen[cell] - 1] != ids[i]:
            cell = cell + 1 & mask
        if not seen[cell] and not (is_padded and ids[i] == padding):
            distinct[count] = ids[i]
            seen[cell] = count = count + 1
        numbers[i] = seen[cell] - 1
    return count


@compiled("void(f4[:, ::1], i8[::1], f4[:, ::1])")
def expand(rows: Array, numbers: Array, out: Array) -> None:
    for i in range(len(numbers)):
        target = out[i]
        if numbers[i] < 0:
            target[:] = 0
            continue
        source = rows[numbers[i]]
        for column in range(len(target)):
            target[column] = source[column]


@compiled("void(f4[:, :], i8[::1], f4[:, ::1])")
def add_up(gradient: Array, numbers: Array, sums: Array) -> None:
    """The gradient of `expand`. Each row of `gradient` is contiguous, but they may lie far apart,
    as they do after the backward of torch.cat."""
    dim, stride = sums.shape[1], gradient.strides[0] // 4
    flat = numba.carray(pointer(gradient.ctypes.data), len(numbers) * stride + dim, np.float32)
    sums[:] = 0
    for i in range(len(numbers)):
        prefetch(flat, (i + _AHEAD) * stride)
        if numbers[i] >= 0:
            source, target = flat[i * stride : i * stride + dim], sums[numbers[i]]
            for column in range(dim):
                target[column] += source[column]
