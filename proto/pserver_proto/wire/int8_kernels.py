"""The compiled loops behind int8.py. They check no bound."""

import numpy as np
from numba import float32, int8, uint8

from pserver_proto.machine.compiling import compiled, read_only
from pserver_proto.model.tensors import Array

_RUN = 256  # as in int8.py; Numba's cache would miss a change there
_FLOATS, _BOUNDS = read_only("float32"), read_only("int64")
_SMALLEST_SCALE = 0x0080  # the least normal bfloat16, whose inverse is finite
_NAN = 0x7FC0


@compiled()
def _scale_bits(largest: int) -> int:
    """The least bfloat16 of which 127 cover the float32 with these bits."""
    if largest >= 0x7F800000:
        return _NAN
    least = np.float32(np.int32(largest).view(np.float32) / np.float32(127))
    return max((int(least.view(np.int32)) + 0xFFFF) >> 16, _SMALLEST_SCALE)


@compiled((_FLOATS, float32, _FLOATS, _BOUNDS, uint8[::1], float32[::1]))
def encode(
    values: Array, sign: float, others: Array, bounds: Array, data: Array, dropped: Array
) -> None:
    """Encode values + sign * others. `dropped` may be empty."""
    sums = np.empty(_RUN, np.float32)
    bits, at = sums.view(np.int32), 0
    for block in range(len(bounds) - 1):
        for start in range(bounds[block], bounds[block + 1], _RUN):
            stop = min(start + _RUN, bounds[block + 1])
            count, own, other = stop - start, values[start:stop], others[start:stop]
            for i in range(count):
                sums[i] = own[i] + sign * other[i]
            largest = np.int32(0)
            for i in range(count):  # without the sign, bits order floats by size, with NaN last
                largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
            word = _scale_bits(int(largest))
            data[at], data[at + 1] = word & 0xFF, word >> 8
            scale = np.int32(word << 16).view(np.float32)
            inverse, codes = np.float32(1) / scale, data[at + 2 : at + 2 + count].view(np.int8)
            if word == _NAN:
                codes[:] = 0
            else:
                for i in range(count):
                    codes[i] = np.int32(np.rint(sums[i] * inverse))
            rest = dropped[start:stop]
            for i in range(len(rest)):
                rest[i] = sums[i] - scale * np.float32(codes[i])
            at += 2 + count


@compiled((read_only("uint8"), _BOUNDS, float32[::1]))
def add_decoded(data: Array, bounds: Array, total: Array) -> None:
    at = 0
    for block in range(len(bounds) - 1):
        for start in range(bounds[block], bounds[block + 1], _RUN):
            run = total[start : min(start + _RUN, bounds[block + 1])]
            scale = np.int32(np.int32(data[at + 1]) << 24 | np.int32(data[at]) << 16).view(
                np.float32
            )
            codes = data[at + 2 : at + 2 + len(run)]
            for i in range(len(run)):
                run[i] += scale * np.float32(int8(codes[i]))
            at += 2 + len(run)
