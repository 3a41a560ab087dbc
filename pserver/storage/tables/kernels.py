"""Everything that runs once for each row, compiled by Numba. Nothing here checks a bound.

The kernels share one file because Numba's disk cache misses edits to functions in other files.

A `store` is the address of a store's fields, which hold its counts and its arrays' addresses. So
one call can serve many `stores`: the k-th takes the items from bounds[k] to bounds[k + 1].

The index is a linear hash table. `heads[bucket]` is the first slot of a chain, and `nodes[slot]` is
that row's id and the next slot; -1 ends a chain. With n rows there are 2n + 1 buckets. Each new row
splits two of them, and each removal joins two, so the index is never rebuilt.

`order` is a circular list from the least to the most recently used row. Entry 0 closes the circle,
and entry slot + 1 holds its older and newer neighbours' entries and the clock at its last use.
"""

from typing import Any

import numba
import numpy as np

from pserver_proto.machine.compiling import compiled, pointer, prefetch
from pserver_proto.model.tensors import Array

# A store's fields. ORDER and TIMES may be 0. WIDTH counts the values of a record.
HEADS, NODES, RECORDS, STAMPS, ORDER, TIMES, WIDTH, ROWS, CLOCK, STAMP, FIELDS = range(11)
ID, NEXT = 0, 1
OLDER, NEWER, USED = 0, 1, 2
QUANTILE_BITS = 12

_AHEAD = 12  # how many rows ahead to prefetch
_LINE_VALUES = 16
_ANY = 1 << 33  # stands for the length of an array that is known only by its address
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FRACTION_BITS = 32 - QUANTILE_BITS
_MANY = "i8[::1], i8[::1]"  # the types of `stores` and `bounds`


# A store's arrays


@compiled()
def _fields(store: int) -> Any:
    return numba.carray(pointer(store), FIELDS, np.int64)


@compiled()
def _index(fields: Array) -> Any:
    heads = numba.carray(pointer(fields[HEADS]), _ANY, np.int32)
    return heads, numba.carray(pointer(fields[NODES]), (_ANY, 2), np.int64)


@compiled()
def _records(fields: Array) -> Any:
    return numba.carray(pointer(fields[RECORDS]), (_ANY, fields[WIDTH]), np.float32)


@compiled()
def _stamps(fields: Array) -> Any:
    return numba.carray(pointer(fields[STAMPS]), _ANY, np.int64)


@compiled()
def _order(fields: Array) -> Any:
    return numba.carray(pointer(fields[ORDER]), (_ANY, 3), np.int64)


@compiled()
def _times(fields: Array) -> Any:
    return numba.carray(pointer(fields[TIMES]), _ANY, np.float64)


# The index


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


@compiled()
def _find(fields: Array, ids: Array, slots: Array) -> int:
    (heads, nodes), rows = _index(fields), fields[ROWS]
    count, mask, absent = len(ids), _mask(2 * rows), 0
    for i in range(count):
        slots[i] = _bucket(ids[i], rows, mask)
    for i in range(count):
        prefetch(heads, slots[min(i + 2 * _AHEAD, count - 1)])
        slots[i] = heads[slots[i]]
    for i in range(count):
        if i + 2 * _AHEAD < count:
            prefetch(nodes, 2 * slots[i + 2 * _AHEAD])
            if slots[i + _AHEAD] >= 0:
                prefetch(nodes, 2 * nodes[slots[i + _AHEAD], NEXT])
        slot = slots[i]
        while slot >= 0 and nodes[slot, ID] != ids[i]:
            slot = nodes[slot, NEXT]
        slots[i] = slot
        absent += slot < 0
    return absent


@compiled(f"i8({_MANY}, i8[::1], i8[::1], i8[::1])")
def find(stores: Array, bounds: Array, ids: Array, slots: Array, lacking: Array) -> int:
    """Fill in each id's slot, or -1. Lists the stores that lack any, and returns how many do."""
    count = 0
    for k in range(len(stores)):
        own = slice(bounds[k], bounds[k + 1])
        if _find(_fields(stores[k]), ids[own], slots[own]):
            lacking[count] = k
            count += 1
    return count


@compiled()
def _split(heads: Array, nodes: Array, rows: int, more: int) -> None:
    """Add the buckets for `more` rows."""
    for new in range(2 * rows + 1, 2 * (rows + more) + 1):
        mask = _mask(new)
        old = new & mask >> 1
        prefetch(nodes, 2 * heads[min(old + 2 * _AHEAD, new - 1)])
        slot = np.int64(heads[old])
        heads[old] = heads[new] = -1
        while slot >= 0:
            following, bucket = nodes[slot, NEXT], _hash(nodes[slot, ID]) & mask
            nodes[slot, NEXT], heads[bucket] = heads[bucket], slot
            slot = following


@compiled()
def _join(heads: Array, nodes: Array, rows: int, fewer: int) -> None:
    """The reverse of `_split`."""
    for last in range(2 * rows, 2 * (rows - fewer), -1):
        bucket, slot = last & _mask(last) >> 1, np.int64(heads[last])
        while slot >= 0:
            following = nodes[slot, NEXT]
            nodes[slot, NEXT], heads[bucket] = heads[bucket], slot
            slot = following


@compiled()
def _repoint(heads: Array, nodes: Array, rows: int, slot: int, target: int) -> None:
    """Make whatever leads to `slot` in its chain lead to `target`."""
    bucket = _bucket(nodes[slot, ID], rows, _mask(2 * rows))
    before = np.int64(heads[bucket])
    if before == slot:
        heads[bucket] = target
        return
    while nodes[before, NEXT] != slot:
        before = nodes[before, NEXT]
    nodes[before, NEXT] = target


@compiled()
def _unlink(heads: Array, nodes: Array, rows: int, slots: Array) -> None:
    count, mask = len(slots), _mask(2 * rows)
    for i in range(count):
        prefetch(nodes, 2 * slots[min(i + 2 * _AHEAD, count - 1)])
        prefetch(heads, _bucket(nodes[slots[min(i + _AHEAD, count - 1)], ID], rows, mask))
        _repoint(heads, nodes, rows, slots[i], nodes[slots[i], NEXT])


@compiled("i8(i8, i8, i8, i8[::1])")
def scan(store: int, part: int, parts: int, ids: Array) -> int:
    """Count the ids whose hash is `part` modulo `parts`, and write as many as fit."""
    (heads, nodes), rows = _index(_fields(store)), _fields(store)[ROWS]
    stride, count = min(parts, (_mask(2 * rows) >> 1) + 1), 0
    for bucket in range(part & stride - 1, 2 * rows + 1, stride):
        prefetch(heads, bucket + 2 * _AHEAD * stride)
        prefetch(nodes, 2 * heads[min(bucket + _AHEAD * stride, 2 * rows)])
        slot = np.int64(heads[bucket])
        while slot >= 0:
            if _hash(nodes[slot, ID]) & parts - 1 == part:
                if count < len(ids):
                    ids[count] = nodes[slot, ID]
                count += 1
            slot = nodes[slot, NEXT]
    return count


# The order of use


@compiled()
def _unlist(order: Array, entry: int) -> None:
    older, newer = order[entry, OLDER], order[entry, NEWER]
    order[older, NEWER], order[newer, OLDER] = newer, older


@compiled()
def _touch(fields: Array, slots: Array, now: float) -> None:
    if not fields[ORDER]:
        return
    count, order, clock = len(slots), _order(fields), fields[CLOCK]
    fields[CLOCK] += count
    for i in range(count):
        if i + 2 * _AHEAD < count:
            prefetch(order, 3 * (slots[i + 2 * _AHEAD] + 1))
            prefetch(order, 3 * order[slots[i + _AHEAD] + 1, OLDER])
            prefetch(order, 3 * order[slots[i + _AHEAD] + 1, NEWER])
        entry = slots[i] + 1
        if not entry:
            continue
        if order[entry, USED]:  # otherwise it is not in the list yet
            _unlist(order, entry)
        newest = order[0, OLDER]
        order[entry, OLDER], order[entry, NEWER], order[entry, USED] = newest, 0, clock + 1 + i
        order[newest, NEWER] = order[0, OLDER] = entry
        if fields[TIMES]:
            _times(fields)[entry - 1] = now


@compiled(f"void({_MANY}, i8[::1], f8)")
def touch(stores: Array, bounds: Array, slots: Array, now: float) -> None:
    """Make slots the most recently used. The clock advances for each, also a negative one."""
    for k in range(len(stores)):
        _touch(_fields(stores[k]), slots[bounds[k] : bounds[k + 1]], now)


@compiled("i8(i8, i8, f8, i8[::1])")
def oldest(store: int, clock: int, time: float, slots: Array) -> int:
    """Fill in the slots unused for longest, but none used after `clock` or `time`. Counts them."""
    fields = _fields(store)
    order, count = _order(fields), 0
    entry = order[0, NEWER]
    while entry and count < len(slots) and order[entry, USED] <= clock:
        if fields[TIMES] and _times(fields)[entry - 1] > time:
            break
        slots[count] = entry - 1
        entry, count = order[entry, NEWER], count + 1
    return count


# Adding and removing rows


@compiled("void(i8, i8[::1], i8[::1], i8, f8)")
def add(store: int, ids: Array, slots: Array, more: int, now: float) -> None:
    """Put new ids at `slots`: the first `more` after the last row, the rest in others' place."""
    fields = _fields(store)
    (heads, nodes), stamps = _index(fields), _stamps(fields)
    _split(heads, nodes, fields[ROWS], more)
    fields[ROWS] += more
    fields[STAMP] += 1
    count, rows, mask = len(ids), fields[ROWS], _mask(2 * fields[ROWS])
    _unlink(heads, nodes, rows, slots[more:])
    for i in range(count):
        prefetch(heads, _bucket(ids[min(i + _AHEAD, count - 1)], rows, mask))
        bucket, slot = _bucket(ids[i], rows, mask), slots[i]
        nodes[slot, ID], nodes[slot, NEXT], stamps[slot] = ids[i], heads[bucket], fields[STAMP]
        heads[bucket] = slot
    _touch(fields, slots, now)


@compiled()
def _move(fields: Array, source: int, target: int) -> None:
    (heads, nodes), records, stamps = _index(fields), _records(fields), _stamps(fields)
    _repoint(heads, nodes, fields[ROWS], source, target)
    nodes[target, ID], nodes[target, NEXT] = nodes[source, ID], nodes[source, NEXT]
    stamps[target] = stamps[source]
    for column in range(fields[WIDTH]):
        records[target, column] = records[source, column]
    if fields[TIMES]:
        _times(fields)[target] = _times(fields)[source]
    if fields[ORDER]:
        order, entry = _order(fields), target + 1
        for column in (OLDER, NEWER, USED):
            order[entry, column] = order[source + 1, column]
        order[order[entry, OLDER], NEWER] = order[order[entry, NEWER], OLDER] = entry


@compiled("void(i8, i8[::1])")
def remove(store: int, slots: Array) -> None:
    """`slots` ascend. The last rows move down into those that become free."""
    fields = _fields(store)
    (heads, nodes), rows, count = _index(fields), fields[ROWS], len(slots)
    _unlink(heads, nodes, rows, slots)
    for i in range(count if fields[ORDER] else 0):
        prefetch(_order(fields), 3 * (slots[min(i + _AHEAD, count - 1)] + 1))
        _unlist(_order(fields), slots[i] + 1)
    for i in range(count):
        slot, last = slots[count - 1 - i], rows - 1 - i
        prefetch(heads, _bucket(nodes[max(0, last - _AHEAD), ID], rows, _mask(2 * rows)))
        if slot != last:
            _move(fields, last, slot)
        if fields[ORDER]:
            _order(fields)[last + 1, USED] = 0
    _join(heads, nodes, rows, count)
    fields[ROWS] -= count
    fields[STAMP] += 1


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


# Reading and changing rows. Negative slots are skipped.


@compiled(f"void({_MANY}, i8[::1], f4[:, ::1])")
def gather(stores: Array, bounds: Array, slots: Array, out: Array) -> None:
    """Copy each slot's weights."""
    for k in range(len(stores)):
        records, stop = _records(_fields(stores[k])), bounds[k + 1]
        for i in range(bounds[k], stop):
            coming = slots[min(i + _AHEAD, stop - 1)] * records.shape[1]
            for column in range(0, out.shape[1], _LINE_VALUES):
                prefetch(records, coming + column)
            if slots[i] >= 0:
                source, target = records[slots[i]], out[i]
                for column in range(len(target)):
                    target[column] = source[column]


@compiled(f"void({_MANY}, i8[::1], i8[::1])")
def stamp(stores: Array, bounds: Array, slots: Array, addresses: Array) -> None:
    """Mark the rows as changed, and give the address of each record, or 0."""
    for k in range(len(stores)):
        fields, stop = _fields(stores[k]), bounds[k + 1]
        stamps, latest = _stamps(fields), fields[STAMP] + 1
        start, size = fields[RECORDS], 4 * fields[WIDTH]
        for i in range(bounds[k], stop):
            prefetch(stamps, slots[min(i + 2 * _AHEAD, stop - 1)])
            addresses[i] = 0
            if slots[i] >= 0:
                addresses[i] = start + slots[i] * size
                stamps[slots[i]] = fields[STAMP] = latest


@compiled("void(i8[::1], f4[:, ::1])")
def scatter(addresses: Array, values: Array) -> None:
    """Write the weights of the records from `stamp`. The last values for a repeated one win."""
    for i in range(len(addresses)):
        coming = addresses[min(i + _AHEAD, len(addresses) - 1)]
        prefetch(numba.carray(pointer(coming), 1, np.float32), 0)
        if addresses[i]:
            source, target = values[i], numba.carray(pointer(addresses[i]), _ANY, np.float32)
            for column in range(len(source)):
                target[column] = source[column]


@compiled("UniTuple(i8, 2)(i8, i8, i8, i8, i8[::1])")
def changed(store: int, since: int, start: int, stop: int, slots: Array) -> tuple[int, int]:
    """Walk down from slot `stop` - 1 to `start`, and fill in those with a stamp above `since`.

    Returns how many, and the lowest slot that it came to.
    """
    stamps, count = _stamps(_fields(store)), 0
    for slot in range(stop - 1, start - 1, -1):
        if stamps[np.uint64(slot)] > since:
            slots[count] = slot
            count += 1
            if count == len(slots):
                return count, slot
    return count, start


# Gradients


@compiled("void(i8[::1], i8[::1])")
def first_positions(ids: Array, firsts: Array) -> None:
    """Where each id first occurs."""
    mask = _mask(4 * len(ids))
    seen = np.zeros(mask + 1, np.int32)
    for i in range(len(ids)):
        cell = _hash(ids[i]) & mask
        while seen[cell] and ids[seen[cell] - 1] != ids[i]:
            cell = cell + 1 & mask
        if not seen[cell]:
            seen[cell] = i + 1
        firsts[i] = seen[cell] - 1


@compiled("void(i8[::1], i8[::1], i8[::1], f4[:, ::1])")
def fold(bounds: Array, ids: Array, slots: Array, gradients: Array) -> None:
    """Add each repeated id's gradient to its first one, and set the repeat's slot to -1."""
    firsts = np.empty(len(ids), np.int64)
    for k in range(len(bounds) - 1):
        start, stop = bounds[k], bounds[k + 1]
        first_positions(ids[start:stop], firsts[start:stop])
        for i in range(start, stop):
            if start + firsts[i] != i:
                slots[i] = -1
                total, repeat = gradients[start + firsts[i]], gradients[i]
                for column in range(len(total)):
                    total[column] += repeat[column]


@compiled("void(i8[::1], i8[::1], f4[:, ::1], i8[::1], f4, i8[::1], i8[::1], f4[:, ::1])")
def append(
    bounds: Array,
    ids: Array,
    values: Array,
    chosen: Array,
    scale: float,
    ends: Array,
    all_ids: Array,
    all_values: Array,
) -> None:
    """Copy the ids and scaled values of table chosen[k] to position ends[k], which advances."""
    for k in range(len(chosen)):
        start, stop, end = bounds[chosen[k]], bounds[chosen[k] + 1], ends[k]
        ends[k] += stop - start
        for i in range(stop - start):
            all_ids[end + i] = ids[start + i]
        source, target = values[start:stop].reshape(-1), all_values[end : ends[k]].reshape(-1)
        for i in range(len(source)):
            target[i] = source[i] * scale
