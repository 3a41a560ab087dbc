"""Everything that runs once for each row, compiled by Numba. Nothing here checks a bound.

The kernels share one file because Numba's disk cache misses edits to functions in other files.

The index is a linear hash table. `heads[bucket]` is the first slot of a chain, and `nodes[slot]` is
that row's id and the next slot; -1 ends a chain. With n rows there are 2n + 1 buckets. Each new row
splits two of them, so the index grows evenly and is never rebuilt.

`order` is a circular list from the least to the most recently used row. Entry 0 closes the circle,
and entry slot + 1 holds its older and newer neighbours' entries and the time of its last use.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from pserver_proto.machine.compiling import compiled
from pserver_proto.model.tensors import Array

ID, NEXT = 0, 1
OLDER, NEWER, USED = 0, 1, 2
QUANTILE_BITS = 12

_AHEAD = 12  # how many rows ahead to prefetch
_LINE_VALUES = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FRACTION_BITS = 32 - QUANTILE_BITS


def _emit_prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, numba.int64), emit


# Prefetches the element at a flat index. It never faults, so the index may be out of bounds.
_prefetch: Callable[[Array, int], None] = intrinsic(_emit_prefetch)


@compiled()
def _mix(number: Any) -> Any:
    """As in model.proto. Shards are chosen by its high half, and buckets by its low half."""
    x = np.uint64(number)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@compiled()
def _hash(id_: int) -> Any:
    return np.int64(_mix(id_) & np.uint64(0xFFFFFFFF))


@compiled()
def _mask(number: int) -> int:
    """The least number of the form 2**k - 1 that is at least `number`."""
    for shift in (1, 2, 4, 8, 16, 32):
        number |= number >> shift
    return number


@compiled()
def _bucket(id_: int, rows: int, mask: int) -> Any:
    bucket = _hash(id_) & mask
    return bucket if bucket <= 2 * rows else bucket & mask >> 1


@compiled("i8(i8[::1], i8, i8)")
def first_stray(ids: Array, shard: int, shards: int) -> int:
    """The position of an id that lives on another shard, or -1."""
    for i in range(len(ids)):
        if np.int64(_mix(ids[i]) >> np.uint64(32)) * shards >> 32 != shard:
            return i
    return -1


@compiled("i8(i4[::1], i8[:, ::1], i8, i8[::1], i8[::1])")
def find(heads: Array, nodes: Array, rows: int, ids: Array, slots: Array) -> int:
    """Fill in each id's slot, or -1. Returns how many are absent."""
    count, mask, absent = len(ids), _mask(2 * rows), 0
    for i in range(count):
        slots[i] = _bucket(ids[i], rows, mask)
    for i in range(count):
        _prefetch(heads, slots[min(i + 2 * _AHEAD, count - 1)])
        slots[i] = heads[slots[i]]
    for i in range(count):
        if i + 2 * _AHEAD < count:
            _prefetch(nodes, 2 * slots[i + 2 * _AHEAD])
            if slots[i + _AHEAD] >= 0:
                _prefetch(nodes, 2 * nodes[slots[i + _AHEAD], NEXT])
        slot = slots[i]
        while slot >= 0 and nodes[slot, ID] != ids[i]:
            slot = nodes[slot, NEXT]
        slots[i] = slot
        absent += slot < 0
    return absent


@compiled("void(i4[::1], i8[:, ::1], i8, i8)")
def split(heads: Array, nodes: Array, rows: int, more: int) -> None:
    """Add the buckets for `more` rows."""
    for new in range(2 * rows + 1, 2 * (rows + more) + 1):
        mask = _mask(new)
        old = new & mask >> 1
        _prefetch(nodes, 2 * heads[min(old + 2 * _AHEAD, new - 1)])
        slot = np.int64(heads[old])
        heads[old] = heads[new] = -1
        while slot >= 0:
            following, bucket = nodes[slot, NEXT], _hash(nodes[slot, ID]) & mask
            nodes[slot, NEXT], heads[bucket] = heads[bucket], slot
            slot = following


@compiled("void(i4[::1], i8[:, ::1], i8, i8[::1], i8[::1])")
def link(heads: Array, nodes: Array, rows: int, ids: Array, slots: Array) -> None:
    """Add new ids to the index, at free slots. `rows` already includes them."""
    count, mask = len(ids), _mask(2 * rows)
    for i in range(count):
        _prefetch(heads, _bucket(ids[min(i + _AHEAD, count - 1)], rows, mask))
        bucket, slot = _bucket(ids[i], rows, mask), slots[i]
        nodes[slot, ID], nodes[slot, NEXT] = ids[i], heads[bucket]
        heads[bucket] = slot


@compiled("void(i4[::1], i8[:, ::1], i8, i8[::1])")
def unlink(heads: Array, nodes: Array, rows: int, slots: Array) -> None:
    count, mask = len(slots), _mask(2 * rows)
    for i in range(count):
        _prefetch(heads, _bucket(nodes[slots[min(i + _AHEAD, count - 1)], ID], rows, mask))
        slot = slots[i]
        bucket = _bucket(nodes[slot, ID], rows, mask)
        before = np.int64(heads[bucket])
        if before == slot:
            heads[bucket] = nodes[slot, NEXT]
            continue
        while nodes[before, NEXT] != slot:
            before = nodes[before, NEXT]
        nodes[before, NEXT] = nodes[slot, NEXT]


@compiled("i8(i4[::1], i8[:, ::1], i8, i8, i8, i8[::1])")
def scan(heads: Array, nodes: Array, rows: int, part: int, parts: int, ids: Array) -> int:
    """Count the ids whose hash is `part` modulo `parts`, and write as many as fit."""
    stride, count = min(parts, (_mask(2 * rows) >> 1) + 1), 0
    for bucket in range(part & stride - 1, 2 * rows + 1, stride):
        _prefetch(heads, bucket + 2 * _AHEAD * stride)
        _prefetch(nodes, 2 * heads[min(bucket + _AHEAD * stride, 2 * rows)])
        slot = np.int64(heads[bucket])
        while slot >= 0:
            if _hash(nodes[slot, ID]) & parts - 1 == part:
                if count < len(ids):
                    ids[count] = nodes[slot, ID]
                count += 1
            slot = nodes[slot, NEXT]
    return count


@compiled("void(i8[:, ::1], i8[::1], i8)")
def touch(order: Array, slots: Array, clock: int) -> None:
    """Make slots the most recently used, at times clock + 1 and on. Negative ones are skipped."""
    count = len(slots)
    for i in range(count):
        if i + 2 * _AHEAD < count:
            _prefetch(order, 3 * (slots[i + 2 * _AHEAD] + 1))
            _prefetch(order, 3 * order[slots[i + _AHEAD] + 1, OLDER])
            _prefetch(order, 3 * order[slots[i + _AHEAD] + 1, NEWER])
        entry = slots[i] + 1
        if not entry:
            continue
        if order[entry, USED]:  # otherwise it is not in the list yet
            older, newer = order[entry, OLDER], order[entry, NEWER]
            order[older, NEWER], order[newer, OLDER] = newer, older
        newest = order[0, OLDER]
        order[entry, OLDER], order[entry, NEWER], order[entry, USED] = newest, 0, clock + 1 + i
        order[newest, NEWER] = order[0, OLDER] = entry


@compiled("i8(i8[:, ::1], i8, i8[::1])")
def oldest(order: Array, clock: int, slots: Array) -> int:
    """Fill in the slots unused for longest, but none used after `clock`. Returns how many."""
    entry, count = order[0, NEWER], 0
    while entry and count < len(slots) and order[entry, USED] <= clock:
        slots[count] = entry - 1
        entry, count = order[entry, NEWER], count + 1
    return count


@compiled("void(i8[::1], i8[::1], i4[::1])")
def first_positions(ids: Array, firsts: Array, seen: Array) -> None:
    """Where each id first occurs. `seen` is zeros; its length is a power of two above len(ids)."""
    mask = len(seen) - 1
    for i in range(len(ids)):
        cell = _hash(ids[i]) & mask
        while seen[cell] and ids[seen[cell] - 1] != ids[i]:
            cell = cell + 1 & mask
        if not seen[cell]:
            seen[cell] = i + 1
        firsts[i] = seen[cell] - 1


@compiled("void(i8[::1], i8[::1], f4[:, ::1])")
def fold(firsts: Array, slots: Array, gradients: Array) -> None:
    """Add each repeated id's gradient to its first one, and set the repeat's slot to -1."""
    for i in range(len(firsts)):
        if firsts[i] != i:
            slots[i] = -1
            total, repeat = gradients[firsts[i]], gradients[i]
            for column in range(len(total)):
                total[column] += repeat[column]


@compiled("void(f4[:, :, ::1], i8[::1], f4[:, ::1])")
def gather(records: Array, slots: Array, out: Array) -> None:
    """Copy the first array of each slot's record. Rows of negative slots are left as they are."""
    count, (_, arrays, dim) = len(slots), records.shape
    for i in range(count):
        coming = slots[min(i + _AHEAD, count - 1)] * arrays * dim
        for column in range(0, dim, _LINE_VALUES):
            _prefetch(records, coming + column)
        if slots[i] >= 0:
            source, target = records[slots[i], 0], out[i]
            for column in range(dim):
                target[column] = source[column]


@compiled("void(f4[:, :, ::1], i8[::1], f4[:, ::1])")
def scatter(records: Array, slots: Array, values: Array) -> None:
    """The reverse of `gather`. The last values for a repeated slot win."""
    for i in range(len(slots)):
        if slots[i] >= 0:
            source, target = values[i], records[slots[i], 0]
            for column in range(len(source)):
                target[column] = source[column]


@compiled("void(i8[::1], i8[::1], f4[:, :, ::1], u8, f4[::1], f4[::1])")
def draw(
    ids: Array, slots: Array, records: Array, seed: int, quantiles: Array, state: Array
) -> None:
    """Write each id's first values to its slot's record, and `state` to the record's other arrays.

    Values are interpolated between `quantiles`. That calls no logarithm or cosine, whose last bits
    would differ between machines.
    """
    _, arrays, dim = records.shape
    key, unit = _mix(seed + _GOLDEN), np.float32(1 / (1 << _FRACTION_BITS))
    for i in range(len(ids)):
        row, stream = records[slots[i], 0], _mix(_mix(ids[i]) ^ key)
        for column in range(dim):
            stream += _GOLDEN
            bits = np.int64(_mix(stream) >> np.uint64(32))
            knot = np.uint64(bits >> _FRACTION_BITS)
            fraction = np.float32(bits & (1 << _FRACTION_BITS) - 1) * unit
            low, high = quantiles[knot], quantiles[knot + np.uint64(1)]
            row[column] = low + (high - low) * fraction
        for array in range(1, arrays):
            row, value = records[slots[i], array], state[array - 1]
            for column in range(dim):
                row[column] = value
